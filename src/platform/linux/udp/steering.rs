//! Builds the classic BPF program with which the kernel picks a datagram's socket. It does no I/O.

use nix::libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_MISC,
    BPF_MOD, BPF_MUL, BPF_OR, BPF_RET, BPF_RSH, BPF_TAX, BPF_TXA, BPF_W, BPF_X, BPF_XOR, SKF_NET_OFF, sock_filter,
};
use vpc_protocol::datagram::{self, FRAGMENT_AT, HEADER_BYTES, HOP_AT, SESSION_AT, SOURCE_AT, TYPE_AT};

use super::lanes::{BULK, IN_BULK, LANES, Sender};

const INDEX_MASK: u32 = 0xff_ffff;
/// The multiplier of Knuth's multiplicative hash.
const SCATTER: u32 = 0x9e37_79b1;

/// The role that owns the port. It determines which header fields identify a sender.
#[derive(Clone, Copy)]
pub enum Reader {
    /// An agent identifies a sender by its source index. The thread is the index's last byte modulo the thread count.
    Agent,
    /// A relay identifies a sender by session and type, so that probes never wait behind data. For a datagram from
    /// another relay, it also uses the source index. The thread is chosen by a hash of the sender's address.
    Relay,
}

impl Reader {
    /// Computes the same sender ID as the first steps of the BPF program.
    pub fn sender_of(self, datagram: &[u8]) -> Option<Sender> {
        let header = datagram.first_chunk::<HEADER_BYTES>()?;
        let number = |at: usize, bytes| header[at..][..bytes].iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte));
        let sender = match self {
            Self::Agent => number(SOURCE_AT, 3),
            Self::Relay => (number(SOURCE_AT, 3) * number(HOP_AT, 1)) ^ number(TYPE_AT, 2) ^ number(SESSION_AT, 4),
        };
        Some(sender & !IN_BULK | if header[FRAGMENT_AT..][..3] == datagram::BULK { IN_BULK } else { 0 })
    }

    /// Builds the program. `moved` pairs senders with socket numbers, and each thread's sockets are consecutive.
    pub fn program(self, threads: usize, moved: impl Iterator<Item = (Sender, usize)>) -> Vec<sock_filter> {
        let source = [load(BPF_W, SOURCE_AT as i32 - 1), with_constant(BPF_AND, INDEX_MASK)];
        let mut steps = source.to_vec();
        if let Self::Relay = self {
            steps.extend(with_field(BPF_MUL, BPF_B, HOP_AT as i32));
            steps.extend(with_field(BPF_XOR, BPF_H, TYPE_AT as i32));
            steps.extend(with_field(BPF_XOR, BPF_W, SESSION_AT as i32));
        }
        steps.push(with_constant(BPF_AND, !IN_BULK));
        steps.extend(if_bulk(with_constant(BPF_OR, IN_BULK)));
        steps
            .extend(moved.flat_map(|(sender, socket)| [unless_equal(sender, 1), step(BPF_RET | BPF_K, socket as u32)]));
        match self {
            Self::Agent => steps.push(with_constant(BPF_AND, 0xff)),
            Self::Relay => steps.extend(hash_of_address()),
        }
        steps.extend([with_constant(BPF_MOD, threads as u32), with_constant(BPF_MUL, LANES as u32)]);
        steps.extend(if_bulk(with_constant(BPF_ADD, BULK as u32)));
        steps.push(step(BPF_RET | BPF_A, 0));
        steps
    }
}

/// Returns steps that apply `change` to the accumulator if the datagram is from a bulk flow.
fn if_bulk(change: sock_filter) -> [sock_filter; 8] {
    let ([a, b, c], restore) = (datagram::BULK, step(BPF_MISC | BPF_TXA, 0));
    [
        step(BPF_MISC | BPF_TAX, 0),
        load(BPF_W, FRAGMENT_AT as i32 - 1),
        with_constant(BPF_AND, INDEX_MASK),
        unless_equal(u32::from_be_bytes([0, a, b, c]), 3),
        restore,
        change,
        step(BPF_MISC | BPF_TAX, 0),
        restore,
    ]
}

/// Returns steps that hash the source port and the last four bytes of the source address. They ignore IP options, which
/// can only make the spread less even.
fn hash_of_address() -> Vec<sock_filter> {
    let sum = |address, port| {
        [&[load(BPF_W, SKF_NET_OFF + address)][..], &with_field(BPF_ADD, BPF_H, SKF_NET_OFF + port)].concat()
    };
    let (ipv4, ipv6) = (sum(12, 20), sum(20, 40));
    let choice = [load(BPF_B, SKF_NET_OFF), with_constant(BPF_RSH, 4), unless_equal(4, ipv4.len() as u8 + 1)];
    let skip = [step(BPF_JMP | BPF_JA, ipv6.len() as u32)];
    [&choice[..], &ipv4, &skip, &ipv6, &[with_constant(BPF_MUL, SCATTER), with_constant(BPF_RSH, 16)]].concat()
}

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(size: u32, at: i32) -> sock_filter {
    step(BPF_LD | size | BPF_ABS, at as u32)
}

fn with_constant(operation: u32, constant: u32) -> sock_filter {
    step(BPF_ALU | operation | BPF_K, constant)
}

/// Returns steps that combine the accumulator with a packet field. The operation must be commutative.
fn with_field(operation: u32, size: u32, at: i32) -> [sock_filter; 3] {
    [step(BPF_MISC | BPF_TAX, 0), load(size, at), step(BPF_ALU | operation | BPF_X, 0)]
}

fn unless_equal(constant: u32, skip: u8) -> sock_filter {
    sock_filter { jf: skip, ..step(BPF_JMP | BPF_JEQ | BPF_K, constant) }
}
