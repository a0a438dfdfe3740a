//! What the server counts, for Prometheus.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, String); N];

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<Labels<2>, Counter>,
    seconds: Family<Labels<1>, Histogram>,
    tokens: Family<Labels<2>, Counter>,
    turns: Family<Labels<1>, Counter>,
    loaded: Family<Labels<1>, Gauge>,
    pub(crate) connections: Gauge,
    pub(crate) request_bytes: Gauge,
}

/// Those of one model.
#[derive(Clone)]
pub(crate) struct ModelMetrics {
    pub(crate) read: Counter,
    pub(crate) generated: Counter,
    pub(crate) turns: Counter,
    pub(crate) loaded: Gauge,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut own = Self {
            registry: Registry::with_prefix("serigraph"),
            requests: Family::default(),
            seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1e-3, 2.0, 17))
            }),
            tokens: Family::default(),
            turns: Family::default(),
            loaded: Family::default(),
            connections: Gauge::default(),
            request_bytes: Gauge::default(),
        };
        let all = &mut own.registry;
        all.register("requests", "Requests that were answered", own.requests.clone());
        all.register("request_seconds", "The time until an answer starts", own.seconds.clone());
        all.register("tokens", "Tokens that were read or generated", own.tokens.clone());
        all.register(
            "turns",
            "Turns of a model, each of which may serve several requests",
            own.turns.clone(),
        );
        all.register("model_loaded", "Whether a model is in memory", own.loaded.clone());
        all.register("connections", "Open connections", own.connections.clone());
        all.register("request_bytes", "Memory that requests hold", own.request_bytes.clone());
        own
    }

    pub(crate) fn of_model(&self, name: &str) -> ModelMetrics {
        let model = ("model", name.to_owned());
        let tokens =
            |kind: &str| self.tokens.get_or_create_owned(&[model.clone(), ("kind", kind.into())]);
        let alone = [model.clone()];
        ModelMetrics {
            read: tokens("read"),
            generated: tokens("generated"),
            turns: self.turns.get_or_create_owned(&alone),
            loaded: self.loaded.get_or_create_owned(&alone),
        }
    }

    pub(crate) fn observe(&self, route: &'static str, status: u16, seconds: f64) {
        let route = ("route", route.to_owned());
        self.requests.get_or_create(&[route.clone(), ("status", status.to_string())]).inc();
        self.seconds.get_or_create(&[route]).observe(seconds);
    }

    pub(crate) fn to_text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes all");
        text
    }
}
