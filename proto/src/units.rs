//! Sizes as people type them.

use thiserror::Error;

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{0:?} is not a size; write a number of bytes, such as 8, 64K or 16MiB")]
pub struct SizeError(String);

/// Parses `8`, `64k`, `64KB` or `64 KiB`. Every prefix is a power of 1024.
pub fn parse_bytes(text: &str) -> Result<u64, SizeError> {
    parse_size::Config::new().with_binary().parse_size(text.trim()).map_err(|_| SizeError(text.into()))
}

/// Writes `bytes` exactly, in the largest unit that divides it.
pub fn format_bytes(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let fits = |(shift, _): &(u32, &str)| bytes != 0 && bytes.trailing_zeros() >= *shift;
    let (shift, unit) = units.into_iter().find(fits).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}
