//! Divides the budget among connections, requests and models.

use serigraph::options::ByteSize;

/// The most texts of a request, and the most sequences that one generates.
pub(crate) const MOST_TEXTS: usize = 2048;
pub(crate) const MOST_CHOICES: usize = 16;

/// The longest head of a request, which is also each connection's buffer.
pub(crate) const HEAD_BYTES: usize = 16 << 10;

/// Connections beyond the limit, which are only told to come back.
pub(crate) const SPARE_CONNECTIONS: usize = 16;

/// A connection's buffers and its task.
const CONNECTION_BYTES: u64 = 40 << 10;

/// The server's own code, and what the allocator keeps for its threads.
const OWN_BYTES: u64 = 3 << 20;

/// A request holds about this many times its body: as it came, as it was parsed, and as it is answered.
pub(crate) const BODY_FACTOR: usize = 3;

/// Requests get this part of a budget, within these bytes.
const REQUESTS_PART: u64 = 12;
const REQUEST_BYTES: [u64; 2] = [2 << 20, 768 << 20];

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) connections: usize,
    /// For all the bodies, queues and answers together.
    pub(crate) request_bytes: usize,
    /// The budget, and what that leaves for the models.
    pub(crate) limit: Option<u64>,
    pub(crate) model_bytes: Option<u64>,
    held: u64,
}

/// What a container has left, less some for the files that it is charged for.
pub(crate) fn container_budget() -> Option<u64> {
    serigraph_runtime::host::container_room().map(|room| room - room / 16)
}

impl Limits {
    /// For a process that has a budget of `limit`, and has `held` some of it already.
    pub(crate) fn new(limit: Option<u64>, held: u64) -> Self {
        let all = limit.unwrap_or(u64::MAX);
        let connections = (all >> 20).clamp(64, 960);
        let requests = (all / REQUESTS_PART).clamp(REQUEST_BYTES[0], REQUEST_BYTES[1]);
        let own = held
            + OWN_BYTES
            + requests
            + (connections + SPARE_CONNECTIONS as u64) * CONNECTION_BYTES;
        Self {
            connections: connections as usize,
            request_bytes: requests as usize,
            limit,
            model_bytes: limit.map(|limit| limit.saturating_sub(own)),
            held,
        }
    }

    /// The least budget, in whole MiB, that leaves the models so many `bytes`.
    pub(crate) fn budget_for(self, bytes: u64) -> u64 {
        let mut limit = bytes.next_multiple_of(1 << 20);
        while let Some(lack @ 1..) =
            Self::new(Some(limit), self.held).model_bytes.map(|own| bytes.saturating_sub(own))
        {
            limit += lack.next_multiple_of(1 << 20);
        }
        limit
    }

    pub(crate) fn body_bytes(self) -> usize {
        self.request_bytes / (BODY_FACTOR + 1)
    }

    pub(crate) fn in_words(self) -> String {
        let [body, all] =
            [self.body_bytes(), self.request_bytes].map(|it| ByteSize::new(it as u64));
        let models = self.model_bytes.map(|it| format!(", and {} for models", ByteSize::new(it)));
        format!(
            "limits   {} connections, bodies of {body}, {all} for all requests{}",
            self.connections,
            models.unwrap_or_default()
        )
    }
}
