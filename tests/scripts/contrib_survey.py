"""Run every contrib case in one process, and print JSON: `contrib_survey.py save|restore DIR`."""

import json
import sys

import contrib_models
import contrib_names
import contrib_numbers
import contrib_tools

action, directory = sys.argv[1:]
results = {
    "models": contrib_models.survey(directory, action == "restore"),
    "tools": contrib_tools.survey(directory),
    "numbers": contrib_numbers.survey(),
    "names": contrib_names.survey(),
}
print(json.dumps(results))
