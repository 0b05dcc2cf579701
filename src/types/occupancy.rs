//! How full a bounded table or queue is.

#[derive(Clone, Copy, Debug)]
pub struct Occupancy {
    pub table: &'static str,
    pub entries: usize,
    pub limit: usize,
}

impl Occupancy {
    pub fn of(table: &'static str, entries: usize, limit: usize) -> Self {
        Self { table, entries, limit }
    }
}
