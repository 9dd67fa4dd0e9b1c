//! `GET /metrics`, one request for each connection. Callers have no key, so each gets little memory and time.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use sheen_hw::Task;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

/// One more closes the oldest, so that idle callers cannot keep Prometheus out.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const LIFETIME: Duration = Duration::from_secs(10);

pub(super) async fn serve<Page: Future<Output = String> + Send>(
    listener: TcpListener,
    scrape: impl Fn() -> Page + Send + Sync + 'static,
) {
    let scrape = Arc::new(scrape);
    let mut open = VecDeque::<Task>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        open.truncate(MAX_CONNECTIONS - 1);
        let scrape = scrape.clone();
        let answer = async move { drop(timeout(LIFETIME, answer(stream, &*scrape)).await) };
        open.push_front(Task::new(tokio::spawn(answer)));
    }
}

async fn answer<Page: Future<Output = String>>(
    mut stream: TcpStream,
    scrape: &impl Fn() -> Page,
) -> io::Result<()> {
    let mut buffer = vec![0; MAX_REQUEST_BYTES];
    let mut len = 0;
    let refusal = loop {
        match stream.read(&mut buffer[len..]).await? {
            0 => return Ok(()),
            more => len += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&buffer[..len]), request.path.and_then(|path| path.split('?').next())) {
            (Err(_), _) => break Some("400 Bad Request"),
            (Ok(httparse::Status::Partial), _) if len < MAX_REQUEST_BYTES => {}
            (Ok(httparse::Status::Partial), _) => break Some("431 Request Header Fields Too Large"),
            _ if request.method != Some("GET") => break Some("501 Not Implemented"),
            (_, Some("/metrics")) => break None,
            _ => break Some("404 Not Found"),
        }
    };
    let (status, body) = match refusal {
        Some(status) => (status, "Sheen answers only GET /metrics.\n".into()),
        None => ("200 OK", scrape().await),
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with input unread would reset the connection, and could cost the caller the reply.
    while stream.read(&mut buffer).await? > 0 {}
    Ok(())
}
