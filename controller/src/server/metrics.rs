//! `/metrics`, for Prometheus.

use std::{sync::Arc, time::Instant};

use axum::{
    extract::{MatchedPath, Request, State},
    http::header,
    middleware::Next,
    response::{IntoResponse, Response},
};
use prometheus_client::{
    encoding::{EncodeLabelSet, text::encode},
    metrics::{
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::{Server, caller::Caller, http::Answer};
use crate::Error;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Served {
    route: String,
    status: u16,
}

pub struct Metrics {
    request_seconds: Family<Served, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        // From a millisecond to about a minute.
        Self {
            request_seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 9))
            }),
        }
    }
}

pub async fn count(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    // The pattern, not the path, so that clients cannot make the table grow.
    let route = request
        .extensions()
        .get::<MatchedPath>()
        .map_or("other", MatchedPath::as_str)
        .to_owned();
    let began = Instant::now();
    let response = next.run(request).await;
    let served = Served {
        route,
        status: response.status().as_u16(),
    };
    server
        .metrics
        .request_seconds
        .get_or_create(&served)
        .observe(began.elapsed().as_secs_f64());
    response
}

/// The request figures are the whole server's; the rest are the calling key's.
pub async fn show(State(server): State<Arc<Server>>, caller: Caller) -> Answer<Response> {
    let listed = caller.fleet().list().await;
    let engine_up = Gauge::<i64>::default();
    engine_up.set(listed.is_ok().into());
    let held = Gauge::<i64>::default();
    held.set(caller.tenant.quota.load().try_into().unwrap_or(i64::MAX));
    let sandboxes = Family::<[(&str, &str); 1], Gauge>::default();
    for state in crate::State::ALL {
        let count = listed
            .iter()
            .flatten()
            .filter(|info| info.state == *state)
            .count();
        sandboxes
            .get_or_create(&[("state", state.as_str())])
            .set(count.try_into().unwrap_or(i64::MAX));
    }

    let mut registry = Registry::with_prefix("napbox");
    registry.register(
        "request_seconds",
        "Time until a request is answered",
        server.metrics.request_seconds.clone(),
    );
    registry.register("engine_up", "Whether the engine answers", engine_up);
    let of_key =
        registry.sub_registry_with_label(("key".into(), caller.tenant.name.clone().into()));
    of_key.register("requests_held", "Requests that run or wait", held);
    of_key.register("sandboxes", "Named sandboxes", sandboxes);
    let mut text = String::new();
    encode(&mut text, &registry)
        .map_err(|error| Error::io("write the metrics", &std::io::Error::other(error)))?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response())
}
