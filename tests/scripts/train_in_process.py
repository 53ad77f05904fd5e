"""Train pickled jobs on this environment's engine: train_in_process.py JOBS RESULTS."""

import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import job_for, run_steps

results = {}
for name, (words, flags) in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
    engine, losses = run_steps(job_for(*words, **flags))
    results[name] = losses, {key: x.tolist() for key, x in engine.weights().items()}
Path(sys.argv[2]).write_bytes(pickle.dumps(results))
