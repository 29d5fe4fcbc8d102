//! A set of ranks that can be sent to other nodes.

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::IntoBytes;

use crate::ids::Rank;

/// It is encoded as its [bytes](Self::as_bytes).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RankSet(FixedBitSet);

impl RankSet {
    pub fn contains(&self, rank: Rank) -> bool {
        self.0.contains(rank.0 as usize)
    }

    pub fn union_with(&mut self, other: &Self) {
        self.0.union_with(&other.0);
    }

    /// Rank `r` is bit `r % 8` of byte `r / 8`. That is how the words lie in memory, since outboard builds
    /// only for little-endian processors.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.as_slice().as_bytes()[..self.0.len().div_ceil(8)]
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        Self(ranks.into_iter().map(|rank| rank.0 as usize).collect())
    }
}

impl Serialize for RankSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_bytes().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RankSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Vec::<u8>::deserialize(deserializer)?;
        let mut bits = FixedBitSet::with_capacity(8 * bytes.len());
        bits.as_mut_slice().as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
        Ok(Self(bits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_travels_as_its_length_and_its_bits_from_the_lowest() {
        let mut set: RankSet = [0, 9].map(Rank).into_iter().collect();
        set.union_with(&[Rank(66)].into_iter().collect());
        let encoded = postcard::to_stdvec(&set).unwrap();
        assert_eq!(encoded, [9, 1, 2, 0, 0, 0, 0, 0, 0, 4]);
        let decoded: RankSet = postcard::from_bytes(&encoded).unwrap();
        assert!((0..1000).filter(|&rank| decoded.contains(Rank(rank))).eq([0, 9, 66]));
        assert_eq!(postcard::to_stdvec(&RankSet::default()).unwrap(), [0]);
    }
}
