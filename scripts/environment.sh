# Sourced from the repository's root: puts what scripts/setup installed first in line.
conda_prefix=$PWD/build/conda
export PATH=$PWD/.venv/bin:$conda_prefix/bin:$PATH:/usr/sbin
export CMAKE_PREFIX_PATH=$conda_prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
