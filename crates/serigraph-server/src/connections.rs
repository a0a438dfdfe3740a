//! Accepts connections up to their limit, and drains them at the end.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

use crate::api::Api;
use crate::limits::{HEAD_BYTES, SPARE_CONNECTIONS};

/// How long the requests in progress have, once the server is told to stop.
const DRAIN: Duration = Duration::from_secs(60);

/// How long a connection beyond the limit has to hear that.
const REFUSING: Duration = Duration::from_secs(2);

/// The pause after the system has refused a connection, as it does when it is out of files.
const PAUSE: Duration = Duration::from_millis(50);

/// Each call waits for another request to stop.
#[cfg(unix)]
fn stops() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let [mut term, mut int] = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    Ok(async move || _ = select(pin!(term.recv()), pin!(int.recv())).await)
}

#[cfg(not(unix))]
fn stops() -> io::Result<impl AsyncFnMut()> {
    Ok(async || _ = tokio::signal::ctrl_c().await)
}

pub(crate) fn serve(
    listener: std::net::TcpListener,
    api: Arc<Api>,
    on_ready: impl FnOnce(),
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (listener, mut stop) = (TcpListener::from_std(listener)?, stops()?);
        let graceful = GracefulShutdown::new();
        on_ready();
        select(pin!(stop()), pin!(accept(listener, &api, &graceful))).await;
        tracing::info!("finishing the requests in progress");
        let drained = timeout(DRAIN, graceful.shutdown());
        if !matches!(select(pin!(drained), pin!(stop())).await, Either::Left((Ok(()), _))) {
            tracing::warn!("some requests were cut off");
        }
        Ok(())
    })
}

async fn accept(listener: TcpListener, api: &Arc<Api>, graceful: &GracefulShutdown) {
    let [served, all] =
        [0, SPARE_CONNECTIONS].map(|more| Arc::new(Semaphore::new(api.limits.connections + more)));
    while let Ok(place) = all.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        let (permit, api, watcher) =
            (served.clone().try_acquire_owned(), api.clone(), graceful.watcher());
        tokio::spawn(async move {
            api.metrics.connections.inc();
            let limit = if permit.is_ok() { Duration::MAX } else { REFUSING };
            let _ = timeout(limit, converse(stream, api.clone(), permit.is_err(), watcher)).await;
            api.metrics.connections.dec();
            drop((permit, place));
        });
    }
}

async fn converse(stream: TcpStream, api: Arc<Api>, is_full: bool, watcher: Watcher) {
    let _ = stream.set_nodelay(true);
    let (mut stream, patience) = (TimeoutStream::new(stream), api.patience);
    stream.set_write_timeout(Some(patience));
    let service = service_fn(move |request| {
        let api = api.clone();
        // Boxed, its state is held only while there is a request.
        Box::pin(async move { Ok::<_, Infallible>(api.answer(request, is_full).await) })
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(HEAD_BYTES)
        .keep_alive(!is_full)
        .serve_connection(TokioIo::new(Box::pin(stream)), service);
    // What a client does wrong is no fault of the server's.
    let _ = watcher.watch(connection).await;
}
