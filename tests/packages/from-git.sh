#!/bin/sh
# Takes the last commit of a checkout by its URL, as a user of cargo would. It writes to the current folder.
set -eu
url=file://$1
# The flags of the checkout, so that a shared target folder already has the dependencies.
export RUSTFLAGS=-Cforce-frame-pointers=yes

cargo install --quiet --locked --debug --git "$url" --root programs outboard-cli outboard-agent
export PATH="$PWD/programs/bin:$PATH"
outboard-agent --version
outboard bench --sizes 8,1M --iters 2 --time-only --json >rows
grep -q '"progress":"offload".*"verified":true' rows

cargo new --quiet --vcs none newcomer
cd newcomer
cargo add --quiet outboard --git "$url"
cat >src/main.rs <<'RUST'
use outboard::{Context, Op};

fn main() -> outboard::Result<()> {
    let team = Context::new()?.team_from_env()?;
    let sums = team.iallreduce(vec![team.rank() as u32 + 1; 100_000], Op::Sum)?.wait()?;
    println!("sum {}", sums[99_999]);
    team.close()
}
RUST
CARGO_PROFILE_DEV_DEBUG=false cargo build --quiet
outboard run --agents 2 -n 3 -- "${CARGO_TARGET_DIR:-target}/debug/newcomer" >printed
[ "$(grep -c '^sum 6$' printed)" = 3 ]
echo "the programs and the crate work from $url"
