//! `/metrics`, in Prometheus's text format.

use std::{
    collections::BTreeMap,
    fmt::Write,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use axum::{
    Extension,
    extract::{MatchedPath, Request, State},
    middleware::Next,
    response::Response,
};

use super::{Server, tenants::Caller};

/// Requests and their total time, by route and status.
#[derive(Default)]
pub struct Metrics(Mutex<BTreeMap<(String, u16), (u64, Duration)>>);

pub async fn count(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    // The pattern, not the path, so that clients cannot make the table grow.
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let began = Instant::now();
    let response = next.run(request).await;
    let mut table = server.metrics.0.lock().unwrap_or_else(PoisonError::into_inner);
    let (count, time) = table.entry((route, response.status().as_u16())).or_default();
    (*count, *time) = (*count + 1, *time + began.elapsed());
    response
}

/// The request figures are the whole server's; the rest are the calling key's.
pub async fn show(State(server): State<Arc<Server>>, Extension(tenant): Caller) -> String {
    let listed = tenant.fleet.list().await;
    let mut text = String::from("# TYPE napbox_request_seconds summary\n");
    for ((route, status), (count, time)) in
        server.metrics.0.lock().unwrap_or_else(PoisonError::into_inner).iter()
    {
        let labels = format!("{{route=\"{route}\",status=\"{status}\"}}");
        let _ = writeln!(
            text,
            "napbox_request_seconds_count{labels} {count}\nnapbox_request_seconds_sum{labels} {}",
            time.as_secs_f64()
        );
    }
    let _ = writeln!(text, "# TYPE napbox_engine_up gauge\nnapbox_engine_up {}", u8::from(listed.is_ok()));
    let _ = writeln!(
        text,
        "# TYPE napbox_requests_held gauge\nnapbox_requests_held{{key=\"{}\"}} {}",
        tenant.name,
        tenant.load()
    );
    text.push_str("# TYPE napbox_sandboxes gauge\n");
    for state in crate::State::ALL {
        let count = listed.iter().flatten().filter(|info| info.state == *state).count();
        let _ = writeln!(text, "napbox_sandboxes{{key=\"{}\",state=\"{state}\"}} {count}", tenant.name);
    }
    text
}
