//! Checks the addresses on which a config makes the agent listen.

use std::net::SocketAddr;

use outboard_proto::control::{Address, DEFAULT_PORT};

use super::{AgentConfig, Problem, require};

/// The longest path or name of a Unix socket.
const MAX_SOCKET_NAME_BYTES: usize = 107;

/// Whether the two cannot both be bound.
fn clash(a: SocketAddr, b: SocketAddr) -> bool {
    // A socket on `[::]` takes the port for IPv4 too.
    let covers = |a: SocketAddr, b: SocketAddr| a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
    a.port() != 0 && a.port() == b.port() && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
}

/// Whether a socket's file name was surely meant as a port, an IP address or this machine.
fn looks_like_a_machine(name: &str) -> bool {
    name.chars().all(|letter| letter.is_ascii_digit() || letter == '.')
        || name.eq_ignore_ascii_case(&rustix::system::uname().nodename().to_string_lossy())
}

impl AgentConfig {
    /// Rewrites each address of `listen` in its one standard form, with `localhost` as an IP address.
    pub(super) fn normalize_addresses(&mut self) {
        for text in &mut self.listen {
            *text = match Address::from(text.as_str()) {
                Address::Tcp(address) => match address.split_once(':') {
                    Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
                        format!("127.0.0.1:{port}")
                    }
                    _ => address,
                },
                other => other.to_string(),
            };
        }
    }

    /// Every TCP address that the agent binds, with its key.
    pub(super) fn tcp_addresses(&self) -> Vec<(&'static str, SocketAddr)> {
        let control = self.listen.iter().filter_map(|text| Some(("listen", text.parse().ok()?)));
        let fabrics = self.fabric.iter().map(|fabric| ("fabric", fabric.listen));
        control.chain(fabrics).chain(self.metrics.listen.map(|address| ("metrics.listen", address))).collect()
    }

    pub(super) fn check_addresses(&self) -> Result<(), Problem> {
        require(!self.listen.is_empty(), "listen", "ranks could not connect; give an address")?;
        for (index, text) in self.listen.iter().enumerate() {
            let malformed = format!(
                "{text:?} is not a socket's path, @NAME, IP:PORT or doca:NAME; write, for example, \
                 \"127.0.0.1:{DEFAULT_PORT}\" or \"./agent.sock\""
            );
            let (is_valid, name) = match Address::from(text.as_str()) {
                Address::Tcp(address) => {
                    self.may_expose(address.parse().map_err(|_| ("listen", malformed))?, "listen")?;
                    continue;
                }
                Address::Path(_) => (!looks_like_a_machine(text) && !text.contains("://"), text.clone()),
                Address::Abstract(name) | Address::Doca(name) => (!name.is_empty(), name),
            };
            require(is_valid, "listen", malformed)?;
            let problem =
                format!("{text:?} is over {MAX_SOCKET_NAME_BYTES} bytes long; choose a shorter one");
            require(name.len() <= MAX_SOCKET_NAME_BYTES, "listen", problem)?;
            require(!self.listen[..index].contains(text), "listen", format!("{text:?} is given twice"))?;
        }
        let addresses = self.tcp_addresses();
        for (index, &(key, address)) in addresses.iter().enumerate() {
            if let Some((other, _)) = addresses[..index].iter().find(|(_, other)| clash(*other, address)) {
                let port = address.port();
                return Err((
                    key,
                    format!("port {port} is used twice, also in `{other}`; give each its own port"),
                ));
            }
        }
        Ok(())
    }
}
