# Puts the oldest Rust that the crates claim to build with first on the path. For scripts to source,
# from the root. It is installed under target/ at first use, which needs x86-64 Linux and micromamba.

version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
rust=$PWD/target/rust-$version
if [ ! -e "$rust/complete" ]; then
  rm -rf "$rust"
  # Their dependencies are a C toolchain, and the system's serves.
  micromamba create --quiet --yes --no-deps -p "$rust" -c conda-forge \
    {rust,rust-src,rust-std-{x86_64,aarch64}-unknown-linux-gnu}="$version.0"
  touch "$rust/complete"
fi
export PATH=$rust/bin:$PATH
