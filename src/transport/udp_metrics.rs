//! Exports the figures of the UDP port that carries an agent's or a relay's datagrams.

use vpc_platform::packets::udp::ReadStatistics;
use vpc_runtime::metrics::Metrics;

pub fn export(read: ReadStatistics, metrics: &Metrics) {
    let threads = metrics.gauge("packet_threads", "Threads that move packets.");
    let segments = metrics.gauge("udp_gso_segments", "Datagrams that one send can carry. 1 means no offload.");
    let buffer = metrics.gauge("udp_receive_buffer_bytes", "The receive buffer that the kernel granted.");
    let drops = metrics.counter("udp_receive_drops_total", "Datagrams that the kernel dropped for a full buffer.");
    let moves = metrics.counter("udp_heavy_senders_total", "Times that a sender was moved out of a full socket.");
    metrics.on_scrape(move || {
        let statistics = read();
        threads.set(statistics.threads as i64);
        segments.set(statistics.gso_segments as i64);
        buffer.set(statistics.receive_buffer_bytes as i64);
        drops.inc_by(statistics.receive_drops.saturating_sub(drops.get()));
        moves.inc_by(statistics.heavy_senders.saturating_sub(moves.get()));
    });
}
