# From the repository's root, with the virtual environment active:
#   wandb sweep --project PROJECT launch/sweep.yaml
#   wandb agent ENTITY/PROJECT/SWEEP_ID
program: launch/train.py
method: bayes
run_cap: 30
metric:
  name: validation/rouge1
  goal: maximize
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 0.0005
    max: 0.01
  dropout:
    distribution: uniform
    min: 0.1
    max: 0.5
  hidden_size:
    values: [64, 128, 256]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --output-dir=runs/sweep/{run}  # winsum replaces {run} with the trial's run id
  # - --data=reviews.csv           # without it, trials train on synthetic reviews
  - ${args}
