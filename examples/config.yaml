# autotrainer train examples/digits_workload.py --config examples/config.yaml
# Every key may be left out. docs/config.md has the defaults.

training:
  epochs: 10
  batch_size: 16                   # for each device
  gradient_accumulation_steps: 2
  max_grad_norm: 1.0               # 0 for no clipping

distributed:
  strategy: ddp                    # ddp, fsdp or deepspeed
  backend:                         # nccl or gloo; by default as the hardware suggests
  find_unused_parameters: false

precision:
  mode: fp32                       # fp32, bf16 or fp16
  loss_scale: dynamic              # or static; for fp16
  initial_scale: 65536

checkpointing:
  save_every_n_epochs: 1
  save_path: checkpoints           # a folder, or a file such as run.ckpt
  resume_from:                     # a checkpoint at save_path is resumed anyway
  save_optimizer_state: true

memory:
  gradient_checkpointing: false
  activation_offload: false
  pin_memory:
  num_workers:
