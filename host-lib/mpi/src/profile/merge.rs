//! Adds up the ranks' tables along a binomial tree, so that no rank holds more than two tables at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use outboard::Collective;
use outboard_mpi_formats::{CallSite, Form, Profile, ProfileRow, Route};
use serde::{Deserialize, Serialize};

use super::kind::RowKey;
use super::sites::{Site, Stacks};
use super::totals::Totals;
use crate::abi::Comm;
use crate::library::{self, LoadedFile};
use crate::policy::Policy;

/// A row lists at most this many sites, and none with less than this share of its time.
const LISTED_SITES: usize = 5;
const LEAST_SITE_SHARE: f64 = 0.02;

/// A [`RowKey`] in terms that are the same in every process.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct RowName {
    collective: Collective,
    form: Form,
    comm_size: u32,
    size_class: u64,
    packed: bool,
    route: Route,
    reason: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct RowSums {
    totals: Totals,
    /// The estimated seconds of each site.
    sites: BTreeMap<Site, f64>,
}

/// The sums of some of the ranks.
#[derive(Serialize, Deserialize)]
pub struct PartialProfile {
    ranks: u32,
    hosts: BTreeSet<String>,
    time: Duration,
    rows: BTreeMap<RowName, RowSums>,
}

impl PartialProfile {
    pub fn of_this_rank(rows: BTreeMap<RowKey, (Totals, Stacks)>, time: Duration, policy: &Policy) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let (mut own, files) =
            (Self { ranks: 1, hosts: [host].into(), time, rows: BTreeMap::new() }, LoadedFile::all());
        for (key, (totals, stacks)) in rows {
            let RowKey { collective, form, comm_size, size_class, packed, .. } = key;
            let name = RowName {
                collective,
                form,
                comm_size,
                size_class,
                packed,
                route: key.route(),
                reason: key.reason(policy),
            };
            own.add_row(name, totals, stacks.sites(&files));
        }
        own
    }

    fn add_row(&mut self, name: RowName, totals: Totals, sites: impl IntoIterator<Item = (Site, f64)>) {
        let row = self.rows.entry(name).or_default();
        row.totals.merge(totals);
        sites.into_iter().for_each(|(site, seconds)| *row.sites.entry(site).or_default() += seconds);
    }

    /// Returns the sums of all ranks on rank 0, and `None` on the others.
    pub fn merge_at_rank_zero(mut self, world: Comm) -> Option<Self> {
        let (rank, size) = (world.rank(), world.size());
        for distance in (0..).map(|exponent| 1 << exponent).take_while(|&distance| distance < size) {
            if rank & distance != 0 {
                world.send(rank - distance, &postcard::to_stdvec(&self).expect("a table can be encoded"));
                return None;
            } else if rank + distance < size {
                let other: Self = postcard::from_bytes(&world.receive(rank + distance))
                    .expect("all ranks run the same layer");
                self.ranks += other.ranks;
                self.hosts.extend(other.hosts);
                self.time += other.time;
                other.rows.into_iter().for_each(|(name, row)| self.add_row(name, row.totals, row.sites));
            }
        }
        Some(self)
    }

    pub fn into_profile(self, started: SystemTime) -> Profile {
        let row = |(name, RowSums { totals, sites })| {
            let RowName { collective, form, comm_size, size_class, packed, route, reason } = name;
            ProfileRow {
                collective,
                form,
                comm_size,
                size_class,
                packed,
                route,
                reason,
                calls: totals.calls,
                bytes: totals.bytes,
                seconds: totals.inside.as_secs_f64(),
                late_seconds: totals.late_seconds(comm_size),
                between_seconds: totals.between.as_secs_f64(),
                sites: heaviest(sites),
            }
        };
        Profile {
            outboard_profile: Profile::VERSION,
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            library: library::name(),
            started: humantime::format_rfc3339_seconds(started).to_string(),
            ranks: self.ranks,
            hosts: self.hosts.len() as u32,
            seconds: self.time.as_secs_f64(),
            rows: self.rows.into_iter().filter(|(_, row)| row.totals.calls != 0).map(row).collect(),
        }
    }
}

fn heaviest(sites: BTreeMap<Site, f64>) -> Vec<CallSite> {
    let total: f64 = sites.values().sum();
    let with_share = |(Site { file, address, function }, seconds)| CallSite {
        file,
        address,
        function,
        share: seconds / total,
    };
    let mut sites: Vec<CallSite> =
        sites.into_iter().map(with_share).filter(|site| site.share >= LEAST_SITE_SHARE).collect();
    sites.sort_by(|a, b| b.share.total_cmp(&a.share));
    sites.truncate(LISTED_SITES);
    sites
}
