import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, overload

class _Struct:
    def __init__(self, **members: Any) -> None: ...

class Build:
    version: str

class Finding:
    message: str
    ok: bool
    def text(self) -> str: ...

class Log:
    def __init__(
        self, rank: int, verbose: bool, write: Callable[[bool, bytes], None], /
    ) -> None: ...
    def info(self, message: str, /) -> None: ...
    def warn(self, message: str, /) -> None: ...
    def tell(self, finding: Finding, /) -> None: ...

class Peers:
    rank: int
    size: int
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, rank: int, size: int, gather: Callable[[bytes], list[bytes]], /) -> None: ...

def require_same_model(peers: Peers, layout: str, /) -> None: ...
def this_build() -> Build: ...
def any_failure(findings: list[Finding], /) -> bool: ...
def findings_text(findings: list[Finding], /) -> str: ...
def findings_json(findings: list[Finding], /) -> str: ...
def choose(what: str, value: str, valid: list[str], /) -> str: ...
def digest(text: str | bytes, /) -> str: ...
def first_line(text: str, /) -> str: ...
def is_out_of_memory(message: str, /) -> bool: ...
def replace_file(path: str | os.PathLike[str], write: Callable[[Path], object], /) -> None: ...
def write_file(path: str | os.PathLike[str], text: str, /) -> None: ...

class Gpu(_Struct):
    name: str
    capability: int
    memory_bytes: int

class Machine:
    gpus: list[Gpu]

class Job:
    rank: int
    local_rank: int
    world_size: int
    procs_per_node: int
    timeout_seconds: int

class Scratch:
    path: Path

def detect() -> Machine: ...
def detect_job() -> Job: ...
def job_in_group(job: Job, rank: int, world_size: int, /) -> Job: ...
def gpu_of(job: Job, visible: int, /) -> int | None: ...
def expand_hosts(hosts: str, /) -> list[str]: ...
def nccl_variables(debug: bool, /) -> dict[str, str]: ...
def probe_scratch() -> Scratch: ...
def node_scratch() -> Path: ...
def return_freed_memory() -> None: ...
def find_compiler() -> str: ...

class LoaderSettings(_Struct):
    native: bool
    workers: int
    prefetch: int
    persistent: bool
    pin_memory: bool
    non_blocking: bool
    batch_size: int

class Settings(_Struct):
    threads: int
    tf32: bool
    cudnn_benchmark: bool
    memory_pool: bool
    small_conv: bool
    fast_dropout: bool
    precision: str
    compile: str
    channels_last: bool
    fused_optimizer: bool
    loader: LoaderSettings
    def __contains__(self, key: str, /) -> bool: ...
    def uses_cuda_graphs(self) -> bool: ...

class TechniqueFilter:
    def obstacle_to(self, key: str, /) -> str: ...
    def restricted(self, stored: Settings, current: Settings, /) -> Settings: ...

def register_technique(key: str, **facts: Any) -> None: ...
def technique_keys() -> list[str]: ...
def count_use(key: str, /) -> None: ...
def uses_of(key: str, /) -> int: ...
def techniques_text() -> str: ...
def techniques_json() -> str: ...

class LoaderTraits(_Struct):
    batch_bytes: int
    pinnable: bool
    can_persist: bool
    native_obstacle: str
    worker_obstacle: str
    resize_obstacle: str

class Traits:
    current: Settings
    gpu: int | None
    layers: int
    dropout: bool
    obstacles: dict[str, str]
    loader: LoaderTraits | None
    batch_size: int | None
    spread_obstacle: str
    checkpoint_obstacle: str
    casts_shards: bool

class Request(_Struct):
    optimize: bool
    amp: bool | None
    compile: bool
    compile_mode: str
    auto_bs: bool
    fsdp: bool
    cpu_offload: bool
    static_graph: bool
    find_unused_parameters: bool
    gradient_checkpointing: bool
    activation_offload: bool
    autotune: bool
    sets_max_bs: bool
    filter: TechniqueFilter
    measures: bool
    follows_rules: bool
    owns_step: bool
    allow_cudagraphs: bool

class TorchFacts(_Struct):
    version: str
    cuda: str
    nccl: str
    gpus: int
    load_error: str
    rebuild: str

class PythonFacts(_Struct):
    frameworks: dict[str, str]
    headers: bool
    triton: bool

class Wrapping(_Struct):
    ddp: bool
    fsdp: bool
    gradient_checkpointing: bool
    activation_offload: bool
    cpu_offload: bool
    bf16_parameters: bool
    static_graph: bool
    find_unused_parameters: bool

class DataSplit(_Struct):
    rank: int
    world: int
    def positions(self, count: int, /) -> list[int]: ...
    def repeats(self, count: int, /) -> bool: ...
    def steps(self, batches: int, drop_last: bool, /) -> int: ...

class Layer(_Struct):
    parent: int
    bytes: int
    is_stack: bool
    callable: bool
    is_matrix: bool
    tied_to: int

MEASURE_FIRST: str

def epoch_seed(seed: int, epoch: int, /) -> int: ...
def sharding_units(layers: list[Layer], /) -> list[int]: ...
def checkpointed_blocks(layers: list[Layer], /) -> list[int]: ...
def will_shard(job: Job, traits: Traits, request: Request, /) -> bool: ...
def spread_obstacle_of(is_spread: bool, is_trainable: bool, /) -> str: ...
def check_outside_parameters(count: int, /) -> Finding | None: ...
def require_same_length(peers: Peers, length: int, /) -> None: ...
def check_same_selection(peers: Peers, selection: str, /) -> Finding | None: ...

class BatchJob(_Struct): ...

def command_for(script: bytes, arguments: list[bytes], python: bytes, /) -> list[bytes]: ...
def run(command: list[bytes], nproc: int | None, own_gpu_first: bool, /) -> int: ...
def should_auto_launch(job: Job, gpus: int, /) -> bool: ...
def starting_folder() -> Path: ...
def note_leaving() -> None: ...
def batch_script(job: BatchJob, /) -> bytes: ...
def write_batch_script(job: BatchJob, folder: Path, /) -> Path: ...

class Plan:
    settings: Settings
    wrapping: Wrapping
    grow_batch: bool

class SearchSpace: ...

def doctor(torch: TorchFacts | None, python: PythonFacts, /) -> list[Finding]: ...
def check_build(build: Build, torch: TorchFacts, /) -> Finding: ...
def check_scratch(scratch: Scratch, /) -> Finding: ...
def check_compile(compiler: str, python: PythonFacts, on_gpu: bool, /) -> Finding | None: ...
def info_text(machine: Machine, job: Job, /) -> str: ...
def info_json(machine: Machine, job: Job, /) -> str: ...
def validate(request: Request, /) -> None: ...
def plan(machine: Machine, job: Job, traits: Traits, request: Request, /) -> Plan: ...
def announce(plan: Plan, log: Log, /) -> None: ...
def search_space(
    machine: Machine, job: Job, traits: Traits, request: Request, /
) -> SearchSpace: ...

class Trial:
    label: str
    config: Settings
    status: str
    speedup: float | None
    ms_per_step: float | None
    compile_seconds: float
    reason: str

class Report(_Struct):
    trials: list[Trial]
    winner: int
    config: Settings
    search_seconds: float
    cached: bool
    interrupted: bool
    speedup: float
    break_even_steps: int | None
    def to_json(self) -> str: ...

class Fingerprint:
    loss: float

class Budget:
    def __init__(self, budget: float | str, /) -> None: ...

class BatchGrowth:
    size: int
    message: str

def search(
    peers: Peers,
    subject: object,
    space: SearchSpace,
    budget: Budget,
    cache: bool,
    refresh: bool,
    workload: str,
    log: Log,
    /,
) -> Report: ...
def last_report() -> Report | None: ...
def prepared_settings() -> Settings: ...
def record_applied(settings: Settings, before: Settings, wrapping: Wrapping, /) -> None: ...
def largest_batch(fits: Callable[[int], bool], start: int, most: int, /) -> int: ...
def grow_batch(
    fits: Callable[[int], bool], current: int, most: int, samples: int, peers: Peers, /
) -> BatchGrowth: ...

class Knobs:
    @property
    def num_workers(self) -> int: ...
    @property
    def prefetch_factor(self) -> int | None: ...
    @property
    def persistent_workers(self) -> bool: ...
    @property
    def pin_memory(self) -> bool: ...
    @property
    def non_blocking(self) -> bool: ...
    @property
    def num_threads(self) -> int | None: ...
    @property
    def batch_size(self) -> int | None: ...
    @property
    def native(self) -> bool: ...
    @property
    def memory_pool(self) -> bool: ...
    def __init__(
        self,
        num_workers: int = 0,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory: bool = False,
        non_blocking: bool = False,
        num_threads: int | None = None,
        batch_size: int | None = None,
        native: bool = False,
        memory_pool: bool = False,
    ) -> None: ...
    def label(self) -> str: ...

class Profile:
    knobs: Knobs
    throughput: float
    data_wait_frac: float
    step_p50_ms: float
    step_p90_ms: float
    startup_ms: float
    cpu_cores: float
    peak_memory_bytes: int
    peak_device_bytes: int
    input_bound: bool
    diagnosis: str
    def to_json(self) -> str: ...

class LoaderTrial(Profile):
    status: str
    speedup: float
    reason: str

class LoaderReport:
    name: str
    baseline: LoaderTrial
    trials: list[LoaderTrial]
    skipped: list[tuple[str, str]]
    search_seconds: float
    interrupted: bool
    best: LoaderTrial
    speedup: float
    diagnosis: str
    def to_markdown(self) -> str: ...
    def to_html(self) -> str: ...
    def to_json(self) -> str: ...

class StepTime:
    def __init__(self, wait: float, compute: float, loading: float, begins: bool, /) -> None: ...

class WorkloadTraits(_Struct): ...

class LoaderSearchOptions(_Struct):
    def validate(self) -> None: ...

def profile(subject: object, knobs: Knobs, steps: int, warmup: int, /) -> Profile: ...
def search_loader_here(
    subject: object, options: LoaderSearchOptions, log: Log, /
) -> LoaderReport: ...
def search_loader_apart(
    command: list[bytes], folder: str, options: LoaderSearchOptions, log: Log, /
) -> LoaderReport: ...
def serve(make_subject: Callable[[], object], folder: Path, /) -> None: ...

Params: TypeAlias = dict[str, int | float | str]
_Space: TypeAlias = dict[str, Dimension]
_Write: TypeAlias = Callable[[Path], None]

SGD_MOMENTUM: float
RUNGS: int

class Preempted(SystemExit): ...
class NotFinite(RuntimeError): ...

class Recipe(_Struct):
    optimizer: str
    lr: float
    weight_decay: float
    batch_size: int
    grad_clip: float
    epochs: int
    label_smoothing: float
    aug_strength: float
    def lr_factor(self, step: int, steps: int, /) -> float: ...

class Problem(_Struct):
    samples: int
    batch_size: int
    resizable: bool
    classifies: bool
    images: bool
    scales_lr: bool

class Dimension:
    kind: str
    low: float
    high: float
    choices: list[int | float | str]
    def __init__(self, kind: str, low: float, high: float, choices: list[Any], /) -> None: ...

class FoundRate:
    lr: float
    reason: str

class Position(_Struct):
    epoch: int
    step: int
    losses: list[float]
    scores: list[float]

class Saved:
    params: Params
    position: Position
    file: Path
    payload_bytes: int
    shards: Path | None

class Checkpoints:
    def __init__(self, path: Path, identity: dict[str, str], peers: Peers, log: Log, /) -> None: ...
    def load(self) -> Saved | None: ...
    def save(self, params: Params, at: Position, collect: Callable[[Path], _Write], /) -> None: ...

class LoopOptions(_Struct):
    recipe: Recipe
    params: Params
    steps_per_epoch: int
    metric: str
    direction: str
    patience: int | None
    min_delta: float
    after_epoch: Callable[[Position], None]
    progress_bar: bool
    def validate(self) -> None: ...

def standard_recipe() -> Recipe: ...
def recipe_from(params: Params, problem: Problem, ranks: int, /) -> Recipe: ...
def params_text(params: Params, /) -> str: ...
def validate_dimension(name: str, dimension: Dimension, /) -> None: ...
def validate_space(space: _Space, problem: Problem, /) -> None: ...
def space_text(space: _Space, /) -> str: ...
def default_space(problem: Problem, /) -> _Space: ...
def plain_params(problem: Problem, /) -> Params: ...
def standard_params(problem: Problem, found_lr: float, /) -> Params: ...
def widened(space: _Space, best: Params, /) -> _Space: ...
def check_search(trials: int, epochs_per_trial: int, /) -> None: ...
def direction_of(metric: str, direction: str, /) -> str: ...
def worst(direction: str, /) -> float: ...
def is_better(value: float, than: float, direction: str, min_delta: float, /) -> bool: ...
@overload
def range_test(step: Callable[[float], float], /) -> FoundRate: ...
@overload
def range_test(
    step: Callable[[float], float], least: float, most: float, count: int, /
) -> FoundRate: ...
def pin_batch_size(
    fits: Callable[[int], bool],
    effective: int,
    devices: int,
    path: bytes,
    retune: bool,
    peers: Peers,
    log: Log,
    /,
) -> tuple[int, int]: ...
def pin_learning_rate(
    find: Callable[[], FoundRate], path: bytes, retune: bool, peers: Peers, log: Log, /
) -> float: ...
def within_host_memory(fits: Callable[[int], bool], limit: int, /) -> Callable[[int], bool]: ...
def require_same(stored: dict[str, str], now: dict[str, str], file: str, /) -> None: ...
def watch_signals(numbers: list[int], /) -> list[int]: ...
def restore_signals(numbers: list[int] = ..., /) -> None: ...
def preempted() -> bool: ...
def reset_preempted() -> None: ...
def stop_preempted(where: str, peers: Peers, log: Log, /) -> NoReturn: ...
def run_epochs(
    learner: object,
    options: LoopOptions,
    checkpoints: Checkpoints | None,
    start: Position,
    peers: Peers,
    log: Log,
    /,
) -> Position: ...
def diverged(message: str, lr: float, /) -> str: ...
def least_of(peers: Peers, work: Callable[[], int], /) -> int: ...
def usable_cores(job: Job, /) -> int: ...
def tf_config(job: Job, /) -> str: ...
def is_in_best_third(score: float, rivals: list[float], direction: str, /) -> bool: ...

class TrainConfig(_Struct):
    epochs: int
    batch_size: int | None
    gradient_accumulation_steps: int
    max_grad_norm: float
    fsdp: bool
    deepspeed: bool
    gloo: bool
    find_unused_parameters: bool
    mode: str
    static_scale: bool
    initial_scale: float
    save_optimizer_state: bool
    gradient_checkpointing: bool
    activation_offload: bool
    pin_memory: bool | None
    num_workers: int | None
    def set(self, key: str, value: str | bytes, where: str, /) -> None: ...
    def unsaved(self) -> TrainConfig: ...
    def with_backend(self, has_gpu: bool, /) -> TrainConfig: ...
    def to_json(self) -> str: ...

class RunFiles:
    saved: Saved | None
    checkpoints: Checkpoints | None
    checkpoint: Path | None
    weights: Path | None
    def __init__(
        self, config: TrainConfig, identity: dict[str, str], peers: Peers, log: Log, /
    ) -> None: ...
    def loop(self, batches: int, lr: float, /) -> LoopOptions: ...

class Card(_Struct):
    source: str
    recipe: Params
    seed: int
    epochs: int
    patience: int | None
    min_delta: float
    loss: str
    metric: str
    direction: str
    lr_scaling: bool
    resumable: bool
    autotuned: bool
    config: TrainConfig
    workload: Path
    settings: Settings
    ranks: int
    environment: dict[str, str]
    identity: dict[str, str]
    losses: list[float]
    scores: list[float]
    def set_curve(self, position: Position, /) -> None: ...
    def has_same_device(self, environment: dict[str, str], /) -> bool: ...
    def write(self, path: Path, log: Log, /) -> None: ...

class Reproduction:
    exact: bool
    differences: list[str]

class Footprint(_Struct):
    parameters: int
    gradients: int
    optimizer_state: int
    activations: int
    peak: int
    capacity: int
    host_only: int
    largest_unit: int

class Measurement(_Struct):
    name: str
    gpu: str | None
    samples_per_step: int
    steps_per_epoch: int
    validation_seconds: float
    memory: Footprint
    def time_steps(self, learner: Any, /) -> None: ...

class ForecastOptions(_Struct):
    epochs: int
    price: float | None
    gpu_memory: int | None
    def validate(self) -> None: ...

class Forecast:
    def __init__(self, measured: Measurement, options: ForecastOptions, /) -> None: ...
    def to_json(self) -> str: ...

class CloudJob(_Struct): ...

A_FUNCTION: str
METRICS: list[str]

def read_config(path: Path | None, /) -> TrainConfig: ...
def resolve(config: TrainConfig, gpu: Gpu | None, ranks: int, log: Log, /) -> TrainConfig: ...
def checkpoint_path(given: Path, /) -> Path: ...
def card_path(given: Any, weights: Any, checkpoint: Any, /) -> Path | None: ...
def environment_of(gpu: Gpu | None, /) -> dict[str, str]: ...
def read_card(path: Path, /) -> Card: ...
def compare(card: Card, rerun: Card, /) -> Reproduction: ...
def usable_memory() -> int: ...
def resident_memory() -> tuple[int, int]: ...
def lone_samples(samples: int, batch_size: int, ranks: int, /) -> str: ...
def sky_task(job: CloudJob, /) -> str: ...
def sky_advice(job: CloudJob, path: str, /) -> str: ...
def write_new_file(folder: Path, name: bytes, ending: str, content: str, /) -> Path: ...
def announce_shortcuts(native: bool, fused: bool, fresh_workers: bool, log: Log, /) -> None: ...
