"""The part of `tf.contrib.graph_editor` that gradient checkpointing and unrolled training use."""
