# scikit-learn's 8x8 digits. The code that this file names is in digits.py beside it.
#
#   evtrain fit examples/digits.yaml optimizer.lr=3e-3
#   evtrain test runs/version_0    # with the best weights

seed: 0
max_epochs: 100
watched: val/loss

data:
  _target_: digits.loaders
  batch_size: 32

model:
  _target_: digits.Network
  width: 16
  dropout: 0.2

optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 5e-3

step: digits.step

checkpoint:
  _target_: evtrain.Checkpoint
  monitor: ${watched}

hooks:
  - _target_: evtrain.EMA
    decay: 0.95
  - _target_: evtrain.EarlyStopping
    monitor: ${watched}
    patience: 4
  - _target_: digits.ShowConfusion
