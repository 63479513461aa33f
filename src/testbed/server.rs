//! HTTP connections, and what requests and answers have in common.

use super::{State, remote, s3};
use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{collections::HashMap, io, sync::Arc, time::Duration};
use tokio::net::TcpListener;

const MAX_UPLOAD_BYTES: usize = 4 << 30;

pub(super) type Body = UnsyncBoxBody<Bytes, io::Error>;
/// An error closes the connection.
pub(super) type Answer = io::Result<Response<Body>>;

pub(super) struct Request {
    pub head: http::request::Parts,
    /// Decoded, without its first slash.
    pub path: String,
    query: HashMap<String, String>,
    pub body: Bytes,
}

impl Request {
    async fn receive(request: http::Request<Incoming>) -> io::Result<Self> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_UPLOAD_BYTES)
            .collect()
            .await
            .map_err(io::Error::other)?;
        let path = head.uri.path().strip_prefix('/').unwrap_or_default();
        let query = head.uri.query().unwrap_or_default();
        Ok(Self {
            path: percent_encoding::percent_decode_str(path)
                .decode_utf8_lossy()
                .into(),
            query: form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
            body: body.to_bytes(),
            head,
        })
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }
}

pub(super) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

pub(super) fn answer(status: StatusCode, bytes: impl Into<Bytes>) -> Answer {
    Response::builder()
        .status(status)
        .body(whole(bytes))
        .map_err(io::Error::other)
}

pub(super) async fn accept(state: Arc<State>, listener: TcpListener) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, until a connection closes.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        state.counters.lock().connections += 1;
        let state = state.clone();
        let service = service_fn(move |request| route(state.clone(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

async fn route(state: Arc<State>, request: http::Request<Incoming>) -> Answer {
    let request = Request::receive(request).await?;
    match request.path.strip_prefix(remote::PATH) {
        Some(command) => remote::serve(&state, command, &request.body),
        None => s3::serve(state, request).await,
    }
}
