// Tests the SLURM batch scripts that autotrainer writes.

#include "launch/sbatch.h"

#include "base/files.h"
#include "catch.h"
#include "support.h"

using namespace autotrainer;

TEST_CASE("a batch script") {
  CHECK(batch_script({.command = {"python", "my train.py", "--lr=0.1"},
                      .name = "train",
                      .nodes = 2,
                      .time = "1d12h",
                      .gpus_per_node = 4,
                      .cpus_per_task = 8,
                      .account = "a #b"}) == R"(#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=1-12:00:00
#SBATCH --account="a #b"
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --kill-on-bad-exit=1 --cpus-per-task=8 python 'my train.py' --lr=0.1
)");
}

TEST_CASE("a time limit as people and SLURM write it") {
  for (const auto* text : {"90m", "1.5h", "1h30m", " 1H 30min", "90", "90:00", "01:30:00", "0-1:30",
                           "5400s", "1.5 hours"}) {
    CHECK(parse_duration(text) == 5400);
  }
  CHECK(parse_duration("2-12") == parse_duration("2.5d"));
  for (const auto* text :
       {"", "0", "-4h", "4x", "h", "1,5h", "30m1h", "1e9d", "99999999999999999999d"}) {
    CHECK_THROWS_WITH(parse_duration(text), has("no time limit"));
  }
}

TEST_CASE("a job that cannot be right is refused") {
  const auto script = [](SlurmJob job) {
    job.command = {"true"};
    job.time = "1h";
    return batch_script(job);
  };
  CHECK_THROWS_WITH(script({.nodes = 0}), has("--nodes is 0"));
  CHECK_THROWS_WITH(script({.gpus_per_node = 2, .tasks_per_node = 1}), has("one task"));
  CHECK_THROWS_WITH(script({.partition = "a\nrm x"}), has("--partition holds a line break"));
  CHECK_THAT(script({.gpus_per_node = 0, .tasks_per_node = 3}), has("per-node=3") && !has("gres"));
}

TEST_CASE("a script that the user has edited is not overwritten") {
  const TempFolder folder;
  const SlurmJob job{.command = {"true"}, .name = "../a b", .time = "1h"};
  const auto first = write_batch_script(job, folder.path);
  CHECK(first == folder.path / "_._a_b.sbatch");
  CHECK(write_batch_script(job, folder.path) == first);
  write_file(first, "edited");
  CHECK(write_batch_script(job, folder.path) == folder.path / "_._a_b-2.sbatch");
  CHECK(read_file(first) == "edited");
}
