# Makes the tools and libraries that scripts/setup installed take precedence over the machine's.
# The other scripts source this file from the repository's root.
conda_prefix=$PWD/build/conda
export PATH=$PWD/.venv/bin:$conda_prefix/bin:$PATH:/usr/sbin
export CMAKE_PREFIX_PATH=$conda_prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
# Packages are installed without bytecode, since most of their modules are never imported. Python
# must be free to save it, or each process would compile torch's sources again.
unset PYTHONDONTWRITEBYTECODE
# ccache then takes a file's headers from the compiler's list, and does not preprocess the file twice.
export CCACHE_DEPEND=1
