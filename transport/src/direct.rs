//! The settings and the keys of the *direct path*, on which an RDMA fabric sends from a rank's buffer and receives into
//! it, with no stop in the pool.
//!
//! A host link knows where a rank's memory is and how long it stays there, so the link asks for the keys and caches them.
//! A fabric owns the protection domain, so it makes them. That takes milliseconds, and happens on another thread. Until a
//! key exists, its buffer is staged.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

use crate::Span;
use crate::device_thread::DeviceThread;

/// Which of its ranks' buffers an agent gets keys for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DirectMode {
    /// The library memory of ranks on the `shm` link, if the buffer is not small.
    #[default]
    Auto,
    /// Small buffers too, and those on the `doca` link if its self-tests pass.
    On,
    /// None. The agent still gives queue pairs to peers that have keys.
    Off,
}

/// A driver's settings for the direct path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectConfig {
    /// Which buffers get keys.
    pub mode: DirectMode,
    /// How many queue pairs the teams may have of their own, on each fabric.
    pub queue_pairs: u32,
}

impl Default for DirectConfig {
    fn default() -> Self {
        Self { mode: DirectMode::Auto, queue_pairs: 256 }
    }
}

/// Which host links a fabric serves on the direct path.
#[derive(Clone, Debug, Default)]
pub struct DirectOffer {
    /// The names of those links.
    pub links: Vec<&'static str>,
    /// The name of each other link, and why its data is staged.
    pub staged: Vec<(&'static str, String)>,
}

/// The two keys of a memory region.
#[derive(Clone, Copy, Debug)]
pub struct KeyPair {
    /// The lkey, by which this end's work requests name the region.
    pub local: u32,
    /// The rkey, by which a peer's do.
    pub remote: u32,
}

/// Keys, for as long as this value lives. Dropping it may be slow.
pub struct KeyGrant {
    /// The keys.
    pub keys: KeyPair,
    /// The addresses that they cover, which need not be mapped in this process.
    pub span: Span,
    /// The registration or the import that they belong to.
    pub guard: Box<dyn Send + Sync>,
}

/// How many bytes of a self-test's memory hold a known pattern. The test overwrites twice as many after them.
pub const PATTERN_BYTES: usize = 32;

/// A fabric's protection domain, as the host links use it. Every method may be slow.
pub trait KeyDomain: Send + Sync {
    /// Registers `pages`.
    ///
    /// # Safety
    /// They must be mapped during the call, and be memory to which no reference is ever formed.
    #[allow(unsafe_code)]
    unsafe fn register(&self, pages: Span) -> io::Result<KeyGrant>;

    /// Gets the keys of the host memory that a DOCA export describes. The export is not trusted.
    fn import(&self, export: &[u8]) -> io::Result<KeyGrant>;

    /// Moves bytes with the keys of `grant` in each way that the direct path does, and checks them. The memory at
    /// `address` holds `pattern`.
    fn test(&self, grant: &KeyGrant, address: u64, pattern: &[u8; PATTERN_BYTES]) -> io::Result<()>;
}

/// Makes the keys for one fabric.
pub struct KeyMaker {
    domain: Arc<dyn KeyDomain>,
    thread: DeviceThread,
    mode: DirectMode,
    links: Vec<&'static str>,
    has_warned: Arc<AtomicBool>,
}

impl KeyMaker {
    /// With `auto`, a smaller buffer is not worth a key and a queue pair.
    const LEAST_AUTO_BYTES: u64 = 64 << 10;

    /// Starts the thread that makes keys in `domain`, for the ranks on `links`.
    pub fn start(domain: Arc<dyn KeyDomain>, mode: DirectMode, links: Vec<&'static str>) -> io::Result<Self> {
        Ok(Self { domain, thread: DeviceThread::start("ob-keys")?, mode, links, has_warned: Arc::default() })
    }

    /// Whether a buffer of `bytes` on the link with this name should get a key.
    #[inline]
    pub(crate) fn serves(&self, link: &str, bytes: u64) -> bool {
        (self.mode == DirectMode::On || bytes >= Self::LEAST_AUTO_BYTES) && self.links.contains(&link)
    }

    /// Whether `key` is one of this fabric's.
    #[inline]
    pub(crate) fn has_made(&self, key: &DirectKey) -> bool {
        Arc::ptr_eq(&self.domain, &key.domain)
    }

    /// Starts to make a key with `make`, which is not called if the key has been dropped by then.
    pub(crate) fn make(
        &self,
        make: impl FnOnce(&dyn KeyDomain) -> io::Result<KeyGrant> + Send + 'static,
    ) -> Arc<DirectKey> {
        let (domain, thread) = (self.domain.clone(), self.thread.clone());
        let key = Arc::new(DirectKey { grant: OnceLock::new(), domain, thread });
        let (wanted, has_warned) = (Arc::downgrade(&key), self.has_warned.clone());
        self.thread.run(move || {
            let Some(key) = wanted.upgrade() else { return };
            let grant = make(&*key.domain).inspect_err(|error| match has_warned.swap(true, Relaxed) {
                false => tracing::warn!(%error, "a buffer is staged for want of a key; later ones are logged as debug"),
                true => tracing::debug!(%error, "a buffer is staged for want of a key"),
            });
            key.grant.get_or_init(|| grant.ok());
        });
        key
    }
}

/// The keys of some of a rank's memory, which may still be in the making. Once made, they last as long as this value.
pub struct DirectKey {
    /// It holds `None` if the keys could not be made.
    grant: OnceLock<Option<KeyGrant>>,
    domain: Arc<dyn KeyDomain>,
    thread: DeviceThread,
}

impl DirectKey {
    /// The keys, if they have been made and cover `span`.
    #[inline]
    pub(crate) fn keys_for(&self, span: Span) -> Option<KeyPair> {
        let grant = self.grant.get()?.as_ref()?;
        grant.span.offset_of(span).map(|_| grant.keys)
    }

    /// Whether the keys could not be made.
    #[inline]
    pub fn is_refused(&self) -> bool {
        matches!(self.grant.get(), Some(None))
    }
}

impl Drop for DirectKey {
    fn drop(&mut self) {
        self.grant.take().flatten().into_iter().for_each(|grant| self.thread.dispose(grant));
    }
}
