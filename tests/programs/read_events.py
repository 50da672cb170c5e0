"""Print the steps and values of one scalar, as TensorBoard reads them from a folder."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

events = EventAccumulator(sys.argv[1]).Reload().Scalars(sys.argv[2])
print(json.dumps([[each.step, each.value] for each in events]))
