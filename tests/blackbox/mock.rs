//! Servers of the tests' own, on loopback or a unix socket.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, UdpSocket},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

pub type Seen = Arc<Mutex<Vec<String>>>;

fn read_head(reader: &mut impl BufRead) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).unwrap_or(0) > 0 {}
    head
}

pub fn response(status: u16, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Answers every request with `hello`. Returns its port, and the heads of the requests so far.
pub fn web_server(address: &str) -> (u16, Seen) {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let seen = Seen::default();
    let result = (listener.local_addr().unwrap().port(), seen.clone());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = read_head(&mut BufReader::new(&client));
            seen.lock().unwrap().push(head);
            let _ = client.write_all(response(200, "hello").as_bytes());
        }
    });
    result
}

/// Answers every request with `body`. Returns its port.
pub fn canned_server(body: String) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client
                .read(&mut [0; 65536])
                .and_then(|_| client.write_all(response(200, &body).as_bytes()));
        }
    });
    port
}

/// Gives each request on a connection the `answer`, and never hangs up. Returns its port, and all
/// lines so far.
pub fn patient_server(answer: &'static str) -> (u16, Seen) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let seen = Seen::default();
    let result = (listener.local_addr().unwrap().port(), seen.clone());
    let serve = move |mut client: std::net::TcpStream| {
        for line in BufReader::new(client.try_clone().unwrap())
            .split(b'\n')
            .map_while(Result::ok)
        {
            seen.lock()
                .unwrap()
                .push(String::from_utf8_lossy(&line).into_owned());
            if line == b"\r" {
                let _ = client.write_all(answer.as_bytes());
            }
        }
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    result
}

/// Gives `answer` as the IPv4 address of every name. Returns its own address, and the names asked
/// for so far.
pub fn name_server(answer: Ipv4Addr) -> (Ipv4Addr, Seen) {
    let bind = |last| {
        UdpSocket::bind((Ipv4Addr::new(127, 53, 53, last), 53))
            .ok()
            .zip(Some(last))
    };
    let (socket, last) = (1..255).find_map(bind).unwrap();
    let seen = Seen::default();
    let result = (Ipv4Addr::new(127, 53, 53, last), seen.clone());
    thread::spawn(move || {
        let mut packet = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut packet) {
            let mut end = 12;
            let mut labels = Vec::new();
            while let length @ 1.. = usize::from(packet[end]) {
                labels.push(String::from_utf8_lossy(&packet[end + 1..=end + length]).into_owned());
                end += length + 1;
            }
            let wants_ipv4 = packet[end + 2] == 1;
            let mut reply = [
                &packet[..2],
                &[0x81, 0x80, 0, 1, 0, wants_ipv4.into(), 0, 0, 0, 0],
                &packet[12..end + 5],
            ]
            .concat();
            if wants_ipv4 {
                seen.lock().unwrap().push(labels.join("."));
                reply.extend(
                    [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]
                        .into_iter()
                        .chain(answer.octets()),
                );
            }
            socket.send_to(&reply, client).unwrap();
        }
    });
    result
}

/// What a meddling engine does with one request.
pub enum Meddle {
    Pass,
    Answer(String),
    /// Replaces one text by another in the request.
    Request(&'static str, &'static str),
    /// The same, in the response.
    Response(&'static str, &'static str),
}

/// Stands in front of the real engine, to play engines and faults that this machine lacks. Returns
/// the requests so far.
pub fn meddling_engine(
    socket: &Path,
    decide: impl Fn(&str) -> Meddle + Send + Sync + 'static,
) -> Seen {
    let listener = UnixListener::bind(socket).unwrap();
    let seen = Seen::default();
    let decide = Arc::new(decide);
    let result = seen.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let seen = seen.clone();
            let decide = decide.clone();
            thread::spawn(move || meddle(&client, &seen, &*decide));
        }
    });
    result
}

fn meddle(mut client: &UnixStream, seen: &Seen, decide: &dyn Fn(&str) -> Meddle) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head = read_head(&mut reader);
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
        .unwrap_or(0);
    let mut body = String::new();
    reader.by_ref().take(length).read_to_string(&mut body)?;
    let Some(line) = head.lines().next() else {
        return Ok(());
    };
    seen.lock().unwrap().push(format!("{head}{body}"));
    let decision = decide(line);
    match &decision {
        Meddle::Answer(answer) => return client.write_all(answer.as_bytes()),
        Meddle::Request(from, to) => body = body.replace(from, to),
        _ => {}
    }
    let mut engine = UnixStream::connect("/var/run/docker.sock")?;
    if head.to_lowercase().contains("upgrade: tcp") {
        engine.write_all(format!("{head}{body}").as_bytes())?;
        let mut from = engine.try_clone()?;
        let mut to = client.try_clone()?;
        thread::spawn(move || {
            io::copy(&mut from, &mut to).and_then(|_| to.shutdown(std::net::Shutdown::Both))
        });
        return io::copy(&mut reader, &mut engine)
            .and_then(|_| engine.shutdown(std::net::Shutdown::Write));
    }
    // HTTP/1.0 has no chunks, so the response can be edited as text.
    let line = line.replace("HTTP/1.1", "HTTP/1.0");
    write!(
        engine,
        "{line}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    let Meddle::Response(from, to) = decision else {
        return io::copy(&mut engine, &mut client).map(drop);
    };
    let answer = io::read_to_string(engine)?.replace(from, to);
    let lines = answer
        .split_inclusive("\r\n")
        .filter(|line| !line.starts_with("Content-Length"));
    client.write_all(lines.collect::<String>().as_bytes())
}
