//! Tells bulk flows from small ones, by a leaky bucket of their bytes in both directions. It does no I/O.

use std::time::Duration;

use vpc_platform::packets::Class;

/// A flow under 10 Mbit/s never fills the bucket.
const LEAK_BYTES_PER_SECOND: u64 = 1_250_000;
/// A full bucket takes 100 ms to empty, by when none of the flow's packets waits in a bulk queue to be overtaken.
const BUCKET_BYTES: u32 = 128 * 1024;

#[derive(Default)]
pub struct FlowRate {
    level: u32,
    pub class: Class,
}

impl FlowRate {
    /// Records a packet that comes `pause` after the one before.
    pub fn note(&mut self, bytes: usize, pause: Duration) {
        let leaked = (pause.as_micros() as u64).saturating_mul(LEAK_BYTES_PER_SECOND) / 1_000_000;
        let left = u64::from(self.level).saturating_sub(leaked) as u32;
        self.level = (left + bytes as u32).min(BUCKET_BYTES);
        if self.level == BUCKET_BYTES {
            self.class = Class::Bulk;
        } else if left == 0 {
            self.class = Class::Small;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_is_bulk_from_a_burst_until_its_queues_must_be_empty() {
        let mut rate = FlowRate::default();
        let mut send = |count, bytes, millis| {
            (0..count).for_each(|_| rate.note(bytes, Duration::from_millis(millis)));
            rate.class
        };
        assert_eq!([send(10_000, 1200, 1), send(100, 60_000, 50)], [Class::Small; 2]);
        assert_eq!([send(3, 60_000, 0), send(1, 60, 100), send(1, 60, 10)], [Class::Bulk, Class::Bulk, Class::Small]);
    }
}
