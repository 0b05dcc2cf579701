//! Fuzz targets for the parsers of kernel and host data, and for TCP segment coalescing.

use std::net::{IpAddr, Ipv4Addr};

use tun_rs::{VIRTIO_NET_HDR_LEN, checksum};
use vpc_protocol::datagram::MAX_DATAGRAM_BYTES;
use vpc_types::{
    fuzz::{Target, from_parts, parts, texts},
    transport::Family,
};

use super::{
    dns::resolv_conf,
    linux::{
        filter::{
            conntrack,
            netfilter::{self, Attributes},
        },
        sockets,
        udp::port_reader,
    },
    packets::{coalesce::WriteBatch, superpacket::Layout},
    text_file,
};

pub const TARGETS: &[Target] = &[
    Target { name: "coalesce", check: coalesce, examples: joined_runs },
    Target {
        name: "text_file",
        check: file,
        examples: || vec![b"\xef\xbb\xbf a \r\n\nb".into(), b"\xff\xfea\0\n\0b\0".into()],
    },
    Target { name: "netlink", check: netlink, examples: || vec![conntrack_reply()] },
    Target { name: "proc_net", check: proc_net, examples: || texts(SOCKET_TABLES) },
    Target {
        name: "resolv_conf",
        check: resolv,
        examples: || texts(&["search a.b\nnameserver 10.0.0.1\n# c\nnameserver ::1"]),
    },
];

fn tcp_start(packet: &[u8]) -> usize {
    if packet[0] >> 4 == 4 { 20 } else { 40 }
}

/// Fixes the packet's checksums, because random mutation would hardly ever produce valid ones.
fn with_checksums(packet: &[u8]) -> Vec<u8> {
    let mut packet = packet.to_vec();
    let Some(tcp) = packet.first().map(|_| tcp_start(&packet)).filter(|tcp| packet.len() >= tcp + 20) else {
        return packet;
    };
    let mut put = |at: usize, sum: &dyn Fn(&[u8]) -> u16| {
        packet[at..at + 2].fill(0);
        let sum = !sum(&packet);
        packet[at..at + 2].copy_from_slice(&sum.to_be_bytes());
    };
    if tcp == 20 {
        put(10, &|packet| checksum(&packet[..20], 0));
    }
    put(tcp + 16, &|packet| {
        let pseudo_header = checksum(&packet[if tcp == 20 { 12 } else { 8 }..tcp], (6 + packet.len() - tcp) as u64);
        checksum(&packet[tcp..], pseudo_header.into())
    });
    packet
}

fn joined_runs() -> Vec<Vec<u8>> {
    let ipv4 = vec![0x45, 0, 0, 48, 0, 0, 0x40, 0, 64, 6, 0, 0, 198, 19, 0, 2, 198, 19, 0, 3];
    let ipv6 = [&[0x60, 0, 0, 0, 0, 28, 6, 64][..], &[0xfd; 32]].concat();
    let segment = |ip: &[u8], nth: u8| {
        [ip, &[0, 1, 0, 2, 0, 0, 0, 8 * nth, 0, 0, 0, 1, 0x50, 0x10, 1, 0, 0, 0, 0, 0], &[nth; 8]].concat()
    };
    [ipv4, ipv6].map(|ip| from_parts((0..4).map(|nth| segment(&ip, nth)))).to_vec()
}

/// Checks that splitting the frames as the kernel would restores each packet's addresses, ports, sequence number and
/// payload.
fn coalesce(input: &[u8]) -> bool {
    let all = || parts(input).filter(|packet| packet.len() <= MAX_DATAGRAM_BYTES).map(with_checksums);
    // A superpacket changes on its way, so it is only checked for panics.
    for mut batch in [true, false].map(WriteBatch::new) {
        all().for_each(|packet| batch.push(&packet));
        batch.drain(|_| {});
    }
    let packets = Vec::from_iter(all().filter(|packet| Layout::of_superpacket(packet).is_none()));
    let mut batch = WriteBatch::new(true);
    packets.iter().for_each(|packet| batch.push(packet));
    let (mut expected, mut has_joined) = (packets.iter(), false);
    batch.drain(|frame| {
        let (virtio, joined) = frame.split_at(VIRTIO_NET_HDR_LEN);
        if virtio == [0; VIRTIO_NET_HDR_LEN] {
            return assert_eq!(joined, expected.next().unwrap());
        }
        has_joined = true;
        let [headers, size] = [2, 4].map(|at| usize::from(u16::from_ne_bytes([virtio[at], virtio[at + 1]])));
        let tcp = tcp_start(joined);
        let sequence = |packet: &[u8]| u32::from_be_bytes(*packet[tcp + 4..].first_chunk().unwrap());
        let flow = if tcp == 20 { 12 } else { 8 }..tcp + 4;
        for (offset, payload) in (0..).step_by(size).zip(joined[headers..].chunks(size)) {
            let packet = expected.next().unwrap();
            assert_eq!((&packet[flow.clone()], &packet[headers..]), (&joined[flow.clone()], payload));
            assert_eq!(sequence(packet), sequence(joined).wrapping_add(offset));
        }
    });
    assert_eq!(expected.next(), None);
    has_joined
}

fn conntrack_reply() -> Vec<u8> {
    let attribute = |kind: u16, value: &[u8]| {
        let padding = &[0; 3][..value.len().next_multiple_of(4) - value.len()];
        [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value, padding].concat()
    };
    let addresses = [attribute(1, &[10, 0, 0, 1]), attribute(2, &[10, 0, 0, 2])].concat();
    let transport = [attribute(1, &[17]), attribute(2, &[0, 53]), attribute(3, &[0, 54])].concat();
    let tuple = [attribute(1, &addresses), attribute(2, &transport)].concat();
    let entry = [attribute(1, &tuple), attribute(2, &tuple), attribute(12, &[0, 0, 0, 9])].concat();
    let message = |kind: u16, body: &[u8]| {
        [&(20 + body.len() as u32).to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 14], body].concat()
    };
    [message(0x100, &entry), message(3, &[])].concat()
}

/// Checks that parsing terminates and reads no byte twice.
fn netlink(input: &[u8]) -> bool {
    // The input is limited to what the kernel puts into one datagram.
    let (input, mut read, mut flows) = (&input[..input.len().min(32 << 10)], 0, 0);
    netfilter::read_replies(input, &mut |_, entry: Attributes| {
        for (kind, value) in entry.all() {
            read += 4 + value.0.len();
            assert!(entry.number(kind).is_none() || entry.get(kind).unwrap().0.len() >= 4);
            assert!(entry.text(kind).is_none_or(|text| !text.contains('\0')));
        }
        for family in [Family::V4, Family::V6] {
            if conntrack::flow_of(entry, family).is_some() {
                assert!(conntrack::deletion(entry, family).is_some());
                flows += 1;
            }
        }
    });
    assert!(read <= input.len());
    flows > 0
}

const SOCKET_TABLES: &[&str] = &[
    "  sl  local_address\n 0: 020013C6:0050 030013C6:9C40 01 0:0 0:0 0 0 0 77 1 0 5\n",
    " 0: 0000000000000000FFFF0000020013C6:0050 00000000:0 01 0:0 0:0 0 0 0 77 1 0 5",
];

/// Checks that each row counts at most once, whatever text surrounds it.
fn proc_net(input: &[u8]) -> bool {
    let table = &*String::from_utf8_lossy(input);
    let own = [IpAddr::from(0x0200_13c6_u32.to_ne_bytes())];
    let count = |table: &str| sockets::count(table, &own, &(32_768..=60_999)).open;
    assert!(count(table) <= table.lines().count());
    assert!(count(&format!("{table}\n{}", SOCKET_TABLES[0])) > count(table));
    assert!(port_reader::drops_in(table, "77").is_none_or(|drops| table.contains(&drops.to_string())));
    count(table) > 0
}

/// Checks that a takeover leaves one active server and loses none, and that undoing it restores every byte.
fn resolv(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    resolv_conf::restored(text);
    let servers = resolv_conf::nameservers(text);
    // A file that already contains our markers is not an original host file.
    if !text.contains("vpc-operator") {
        let taken = resolv_conf::pointed_at(text, Ipv4Addr::LOCALHOST.into());
        assert_eq!(taken.lines().filter(|line| line.starts_with("nameserver")).count(), 1);
        assert_eq!(resolv_conf::nameservers(&taken)[1..], servers);
        assert_eq!(resolv_conf::restored(&taken), text);
        assert_eq!(resolv_conf::without_stub(&resolv_conf::with_stub(text)), resolv_conf::without_stub(text));
    }
    !servers.is_empty()
}

/// Checks that tidying is idempotent and does not depend on the encoding.
fn file(input: &[u8]) -> bool {
    let Some(text) = text_file::tidy(input) else { return false };
    assert!(text.lines().all(|line| !line.is_empty() && line.trim() == line));
    let utf16: Vec<_> = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_be_bytes).collect();
    assert_eq!([text_file::tidy(text.as_bytes()), text_file::tidy(&utf16)], [Some(text.clone()), Some(text)]);
    true
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
