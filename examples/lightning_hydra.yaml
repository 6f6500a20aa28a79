lr: 0.01
batch_size: 32
crash_at: null

trainer:
  num_nodes: 1
  max_epochs: 5
  log_every_n_steps: 10
  enable_progress_bar: false
  enable_model_summary: false
  enable_checkpointing: false
