"""The demo's training, from Python. Run it from the top of the checkout; further settings come from FTRUN_*."""

import ftrun

settings = ftrun.load_settings("examples/demo.yaml", output_dir="outputs/from-python", max_steps=4)
try:
    result = ftrun.train(settings)
except ftrun.Stopped as stop:
    raise SystemExit(stop.exit_code) from None
print(f"{result.steps} steps took the loss from {result.first_loss:.2f} to {result.last_loss:.2f}.")
