//! How ranks find each other before they have a team.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Values of up to this size are exchanged in a single allgather.
const FIRST_BYTES: usize = 256;
const LONGEST_BYTES: usize = 16 << 20;

/// The caller's own way to exchange a few bytes among the ranks of a new team, such as `MPI_Allgather`.
pub trait Bootstrap {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Fills `all` with every rank's `mine`, in rank order. All ranks pass the same length.
    fn allgather(
        &mut self,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

/// Allgathers one serializable value from each rank.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    bootstrap: &mut dyn Bootstrap,
    mine: &T,
) -> Result<Vec<T>> {
    let garbled = || {
        Error::Formation(
            "the ranks run different releases of outboard, or the allgather mixes up its data".into(),
        )
    };
    let encoded = postcard::to_stdvec(mine).expect("a vector can grow");
    let record = [&(encoded.len() as u32).to_le_bytes()[..], &encoded].concat();
    let length =
        |record: &[u8]| 4 + u32::from_le_bytes([record[0], record[1], record[2], record[3]]) as usize;
    let mut width = FIRST_BYTES;
    for _ in 0..2 {
        let mut padded = record.clone();
        padded.resize(width, 0);
        let mut all = vec![0; width * bootstrap.size()];
        bootstrap.allgather(&padded, &mut all).map_err(|error| match error.downcast::<Error>() {
            Ok(error) => *error,
            Err(error) => Error::Formation(format!("the allgather failed: {error}")),
        })?;
        if all[bootstrap.rank() * width..][..width] != padded {
            return Err(garbled());
        }
        match all.chunks(width).map(length).max().unwrap_or(0) {
            longest if longest <= width => {
                return all
                    .chunks(width)
                    .map(|r| postcard::from_bytes(&r[4..]).map_err(|_| garbled()))
                    .collect();
            }
            longest if longest <= LONGEST_BYTES => width = longest,
            _ => break,
        }
    }
    Err(garbled())
}
