//! The `--sizes` flag.

use std::str::FromStr;

use anyhow::ensure;
use outboard_proto::parse_bytes;

/// Sizes in bytes, from a comma-separated list of sizes and of `MIN:MAX` ranges that go by doubling.
#[derive(Clone, Debug)]
pub struct Sizes(pub Vec<u64>);

impl FromStr for Sizes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut sizes = Vec::new();
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (min, max) = item.split_once(':').unwrap_or((item, item));
            let (min, max) = (parse_bytes(min)?, parse_bytes(max)?);
            ensure!(min <= max, "the range {item} is empty; write the smaller size first");
            let doubled = std::iter::successors(Some(min), |size| Some(size.checked_mul(2)?.max(1)));
            sizes.extend(doubled.take_while(|&size| size < max).chain([max]));
        }
        ensure!(!sizes.is_empty(), "there is no size; write MIN:MAX or A,B,C, such as 8,64K,16M");
        Ok(Self(sizes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges() {
        let sizes = |text: &str| text.parse::<Sizes>().map(|sizes| sizes.0).ok();
        assert_eq!(sizes("8, 64k,1MiB,"), Some(vec![8, 65536, 1 << 20]));
        assert_eq!(sizes("0:4,1K:3K"), Some(vec![0, 1, 2, 4, 1024, 2048, 3072]));
        for bad in ["", "8:", "4:2", "1:2:4", "-1", "big"] {
            assert_eq!(sizes(bad), None, "{bad}");
        }
    }
}
