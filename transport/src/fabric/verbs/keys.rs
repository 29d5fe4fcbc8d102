//! Decides which host links get the direct path, and makes their keys in the fabric's protection domain.

use std::io;
use std::sync::Arc;

use super::self_test;
use crate::Span;
use crate::direct::{DirectConfig, DirectMode, DirectOffer, KeyDomain, KeyGrant, KeyMaker, PATTERN_BYTES};
use crate::link::LinkConfig;
#[cfg(feature = "doca")]
use crate::link::doca::Bridge;
use crate::verbs::raw::{Access, Adapter, ProtectionDomain, Registration};

pub(super) struct VerbsKeys {
    pub domain: Arc<ProtectionDomain>,
    /// It is set if the domain is DOCA's.
    #[cfg(feature = "doca")]
    bridge: Option<Arc<Bridge>>,
}

impl VerbsKeys {
    /// Chooses the fabric's protection domain on `adapter`, and finds out which of `links` can have keys in it.
    pub fn open(
        adapter: Arc<Adapter>,
        config: DirectConfig,
        links: &[LinkConfig],
    ) -> io::Result<(Self, DirectOffer)> {
        let (mut offer, mut bridged) = (DirectOffer::default(), None);
        for link in links {
            let verdict = match (link, config.mode) {
                (_, DirectMode::Off) => Err("the config has `direct = \"off\"`".into()),
                _ if config.queue_pairs == 0 => Err("the config has `quota.queue_pairs = 0`".into()),
                (LinkConfig::Shm | LinkConfig::ShmSharedOnly, _) => Ok(()),
                (LinkConfig::Rdma(_), _) => Err("that link's keys do not work on the fabric".into()),
                (LinkConfig::Doca(_), DirectMode::Auto) => {
                    Err("no card has run the direct path; `direct = \"on\"` tries it".into())
                }
                (LinkConfig::Doca(_), DirectMode::On) => {
                    Self::through_bridge(&adapter).map(|keys| bridged = Some(keys)).map_err(|error| {
                        tracing::warn!(%error, "the direct path has failed its self-test, so the doca link is staged");
                        format!("the self-test has failed: {error}")
                    })
                }
            };
            match verdict {
                Ok(()) => offer.links.push(link.name()),
                Err(reason) => offer.staged.push((link.name(), reason)),
            }
        }
        let keys = match bridged {
            Some(keys) => keys,
            None => Self {
                domain: ProtectionDomain::new(adapter)?,
                #[cfg(feature = "doca")]
                bridge: None,
            },
        };
        Ok((keys, offer))
    }

    /// Opens the adapter's device again through DOCA, whose keys work only in DOCA's own domain, and tests such a key on
    /// the card's memory.
    #[cfg(feature = "doca")]
    #[allow(unsafe_code)]
    fn through_bridge(adapter: &Adapter) -> io::Result<Self> {
        let bridge = Bridge::open(&adapter.port_name().0)?;
        // SAFETY: DOCA has opened this device with libibverbs, and keeps the domain for as long as the bridge lives.
        let domain = unsafe { ProtectionDomain::borrow(bridge.domain()?.cast(), adapter, bridge.clone()) }?;
        let pattern = self_test::random_pattern()?;
        let grant = bridge.own_memory(&pattern, 3 * PATTERN_BYTES)?;
        self_test::run(&domain, &grant, grant.span.start() as u64, &pattern)?;
        Ok(Self { domain, bridge: Some(bridge) })
    }

    #[cfg(not(feature = "doca"))]
    fn through_bridge(_: &Adapter) -> io::Result<Self> {
        Err(io::Error::other("this build has no DOCA"))
    }

    pub fn into_maker(self, config: DirectConfig, offer: &DirectOffer) -> io::Result<KeyMaker> {
        KeyMaker::start(Arc::new(self), config.mode, offer.links.clone())
    }
}

impl KeyDomain for VerbsKeys {
    #[allow(unsafe_code)]
    unsafe fn register(&self, pages: Span) -> io::Result<KeyGrant> {
        Registration::require_spare_room(pages.len() as u64)?;
        // SAFETY: the caller's promise. The adapter keeps the pages themselves, whatever becomes of their mapping.
        let region = unsafe { Registration::new(&self.domain, pages, Access::RemoteWrite) }?;
        Ok(KeyGrant { keys: region.keys(), span: pages, guard: Box::new(region) })
    }

    #[cfg_attr(not(feature = "doca"), expect(unused_variables))]
    fn import(&self, export: &[u8]) -> io::Result<KeyGrant> {
        #[cfg(feature = "doca")]
        if let Some(bridge) = &self.bridge {
            return bridge.import(export);
        }
        Err(io::ErrorKind::Unsupported.into())
    }

    fn test(&self, grant: &KeyGrant, address: u64, pattern: &[u8; PATTERN_BYTES]) -> io::Result<()> {
        self_test::run(&self.domain, grant, address, pattern)
    }
}
