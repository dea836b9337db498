"""`tf.contrib.cudnn_rnn`, made of ordinary ops, so that it runs on a CPU and can be divided."""
