//! A loopback server whose every answer a test writes, usually by changing another server's.

use crate::harness::Mount;
use aicache::testbed::{BUCKET, REGION};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::{sync::Arc, time::Duration};

type Headers = Vec<(String, String)>;

/// It serves until the process ends.
pub struct Front {
    pub endpoint: String,
}

impl Front {
    pub fn start(answer: impl Fn(Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let answer = Arc::new(answer);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let answer = answer.clone();
                std::thread::spawn(move || answer(Request::read(&socket)?).write(&socket));
            }
        });
        Self { endpoint }
    }

    /// `answer` is also given the endpoint of the server behind.
    pub fn before(
        server: &str,
        answer: impl Fn(Request, &str) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let server = server.to_owned();
        Self::start(move |request| answer(request, &server))
    }

    /// Prepares a mount of the bucket through this server.
    pub fn prepare(&self, flags: &[&str]) -> Mount {
        let mut mount = Mount::prepare(&format!("s3://{BUCKET}"), flags);
        mount.set_flag("--endpoint-url", &self.endpoint);
        mount.set_flag("--region", REGION);
        mount
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Request {
    fn read(socket: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(socket);
        let ([method, target], headers) = read_head(&mut reader)?;
        let length = find(&headers, "content-length").map_or(0, |it| it.parse().unwrap());
        let mut body = vec![0; length];
        reader.read_exact(&mut body)?;
        Ok(Self {
            method,
            target,
            headers,
            body,
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }

    pub fn is_listing(&self) -> bool {
        self.target.contains("delimiter=")
    }

    pub fn is_read(&self) -> bool {
        self.method == "GET" && !self.is_listing()
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self
    }

    /// Sends it as it is, so that its signature still holds.
    pub fn send_to(&self, endpoint: &str) -> Reply {
        let mut socket = TcpStream::connect(&endpoint["http://".len()..]).unwrap();
        let line = format!("{} {} HTTP/1.1", self.method, self.target);
        write_message(&socket, &line, &self.headers, &self.body).unwrap();
        let mut reader = BufReader::new(&mut socket);
        let ([_, status], headers) = read_head(&mut reader).unwrap();
        let mut body = Vec::new();
        reader.read_to_end(&mut body).unwrap();
        Reply {
            status: status.parse().unwrap(),
            headers,
            body,
            pace: None,
        }
    }
}

#[derive(Clone)]
pub struct Reply {
    pace: Option<(usize, Duration)>,
    pub status: u16,
    headers: Headers,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let (headers, empty) = Default::default();
        Self {
            status,
            headers,
            body: empty,
            pace: None,
        }
        .with_body(body)
    }

    pub fn refusal(status: u16, code: &str) -> Self {
        Self::new(status, format!("<Error><Code>{code}</Code></Error>"))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }

    pub fn with(self, name: &str, value: impl ToString) -> Self {
        let mut reply = self.without(name);
        reply.headers.push((name.into(), value.to_string()));
        reply
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self
    }

    pub fn with_body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        let length = self.body.len();
        self.with("content-length", length)
    }

    pub fn with_text(self, change: impl FnOnce(&str) -> String) -> Self {
        let text = change(str::from_utf8(&self.body).unwrap());
        self.with_body(text)
    }

    /// Sends the body in chunks, and does not declare its length.
    pub fn chunked(mut self) -> Self {
        let chunks = self.body.chunks(50_000).chain([&[][..]]);
        let framed =
            chunks.map(|it| [format!("{:x}\r\n", it.len()).as_bytes(), it, b"\r\n"].concat());
        self.body = Vec::from_iter(framed).concat();
        self.without("content-length")
            .with("transfer-encoding", "chunked")
    }

    /// Pauses after each so many `bytes` of the body.
    pub fn paced(self, bytes: usize, pause: Duration) -> Self {
        let pace = Some((bytes, pause));
        Self { pace, ..self }
    }

    fn write(&self, mut socket: &TcpStream) -> io::Result<()> {
        let line = format!("HTTP/1.1 {} Status", self.status);
        let Some((bytes, pause)) = self.pace else {
            return write_message(socket, &line, &self.headers, &self.body);
        };
        write_message(socket, &line, &self.headers, &[])?;
        for piece in self.body.chunks(bytes) {
            socket.write_all(piece)?;
            std::thread::sleep(pause);
        }
        Ok(())
    }
}

fn find<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    let (_, value) = headers.iter().find(|(other, _)| other == name)?;
    Some(value)
}

/// The first two words of a message, and its headers.
fn read_head(reader: &mut impl BufRead) -> io::Result<([String; 2], Headers)> {
    let mut lines = reader.lines().map_while(Result::ok);
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let words = [0, 1].map(|at| first.split(' ').nth(at).unwrap_or_default().into());
    let headers = lines.map_while(|line| {
        let (name, value) = line.split_once(':')?;
        Some((name.to_lowercase(), value.trim().to_owned()))
    });
    Ok((
        words,
        headers.filter(|(name, _)| name != "connection").collect(),
    ))
}

fn write_message(
    mut socket: &TcpStream,
    line: &str,
    headers: &Headers,
    body: &[u8],
) -> io::Result<()> {
    let headers: String = headers
        .iter()
        .map(|(name, it)| format!("{name}: {it}\r\n"))
        .collect();
    let head = format!("{line}\r\nconnection: close\r\n{headers}\r\n");
    socket.write_all(&[head.as_bytes(), body].concat())
}
