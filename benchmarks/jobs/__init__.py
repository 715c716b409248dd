"""Training jobs on made-up data, written the way that users write them."""

from jobs import (
    decoder,
    digits,
    encoder,
    gan,
    gru,
    minimal,
    photos,
    plain,
    recommender,
    tabular,
    unet,
)
from jobs.job import Job
from workloads import WORKLOADS

JOBS = {
    **{name: plain.job(workload) for name, workload in WORKLOADS.items()},
    "digits": Job(digits.make_data, digits.train),
    "unet": Job(unet.Discs, unet.train),
    "gru": Job(gru.Windows, gru.train),
    "decoder": Job(decoder.Blocks, decoder.train),
    "encoder": Job(encoder.Reviews, encoder.train),
    "recommender": Job(recommender.make_data, recommender.train),
    "tabular": Job(tabular.Table, tabular.train),
    "photos": Job(photos.make_data, photos.train),
    "gan": Job(gan.make_data, gan.train),
}

# These wait for their data, so no kernel can speed them up much.
INPUT_BOUND = {"jpeg_cnn", "array_cnn", "photos"}

# These leave nothing to gain, so they show what the tuner itself costs.
MINIMAL_JOBS = {
    "tiny": Job(minimal.Points, minimal.train_tiny),
    "one_layer": Job(minimal.Points, minimal.train_one_layer),
}
