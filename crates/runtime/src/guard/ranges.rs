//! Classifies IP addresses as local, private or public.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// This host, link-local ranges, and the metadata services that lie outside those.
pub(super) static LOCAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(
        "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32 \
         fe80::/10 fd00:ec2::/32 fd20:ce::254/128",
    )
});

/// All that the internet does not route. GKE takes its Services' addresses from 34.118.224.0/20.
pub(super) static PRIVATE: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(
        "10.0.0.0/8 34.118.224.0/20 100.64.0.0/10 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
         192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
         ::/3 2001::/23 2001:db8::/32 3fff::/20 4000::/2 8000::/1",
    )
});

fn ranges(list: &str) -> Vec<IpNet> {
    list.split(' ').map(|range| range.parse().expect("it is a range")).collect()
}

pub(super) fn is_in(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

/// The IPv4 address embedded in an IPv6 one, or else the address itself. `::` and `::1` give
/// addresses in 0.0.0.0/8.
pub(super) fn embedded_ipv4(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    let shift = match v6.segments() {
        [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => 0,
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => 0,
        [0x2002, ..] => 80,
        _ => return address,
    };
    Ipv4Addr::from_bits((v6.to_bits() >> shift) as u32).into()
}
