//! `serigraph serve`, through sockets on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::Folder;
use crate::models::{self, Dialect};

struct Server {
    child: Child,
    address: String,
}

/// A status, a head in lower case, and a body.
struct Answer(u16, String, String);

impl Answer {
    fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self(head[9..12].parse().unwrap(), head.to_lowercase(), body.into())
    }

    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.0, 200, "{}", self.2);
        serde_json::from_str(&self.2).unwrap()
    }
}

impl Server {
    fn start(folder: &Folder, line: &str) -> Self {
        Self::try_start(folder, line).unwrap()
    }

    /// The error is its log.
    fn try_start(folder: &Folder, line: &str) -> Result<Self, String> {
        let mut command = folder.command(&format!("serve --port 0 {line}"));
        let log = fs::File::create(folder.path("log")).unwrap();
        let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let address = lines.find_map(|it| Some(it.ok()?.split_once("http://")?.1.to_owned()));
        let own = Self { child, address: address.unwrap_or_default() };
        Some(own)
            .filter(|it| !it.address.is_empty())
            .ok_or_else(|| String::from_utf8(folder.read("log")).unwrap())
    }

    fn send(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    /// HTTP 1.0 has no chunks, and ends with its connection.
    fn open(&self, path: &str, headers: &str, body: &str) -> TcpStream {
        let (method, len) = (if body.is_empty() { "GET" } else { "POST" }, body.len());
        self.send(&format!(
            "{method} {path} HTTP/1.0\r\n{headers}Content-Length: {len}\r\n\r\n{body}"
        ))
    }

    fn post(&self, path: &str, body: &Value) -> Answer {
        Answer::read(self.open(path, "", &body.to_string()))
    }

    fn get(&self, path: &str, headers: &str) -> Answer {
        Answer::read(self.open(path, headers, ""))
    }

    /// The value of the first metric whose line starts so.
    fn metric(&self, start: &str) -> f64 {
        let text = self.get("/metrics", "").2;
        let line = text.lines().find(|it| it.starts_with(&format!("serigraph_{start}")));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    #[track_caller]
    fn await_metric(&self, start: &str, holds: impl Fn(f64) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !holds(self.metric(start)) {
            assert!(Instant::now() < deadline, "{start} is {}", self.metric(start));
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn floats(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn many_clients_get_the_embeddings_that_the_command_gives() {
    let (folder, model) = (Folder::new(), models::embedder());
    let texts = Vec::from_iter((1..=24).map(|len| "abc ".repeat(len)[..len * 3].to_owned()));
    folder.write("texts.txt", texts.join("\n"));
    folder.exits(0, &format!("embed {} -i texts.txt -o out.npy", model.path().display()));
    let (_, expected) = crate::array::<f32>(&folder.read("out.npy"));
    let server = Server::start(&folder, &format!("e={} --memory 64MiB", model.path().display()));
    let ask =
        |text| server.open("/v1/embeddings", "", &json!({"model": "e", "input": text}).to_string());
    for (stream, own) in Vec::from_iter(texts.iter().map(ask)).into_iter().zip(expected.chunks(32))
    {
        let found = floats(&Answer::read(stream).json()["data"][0]["embedding"]);
        assert!(found.len() == 32 && found.iter().zip(own).all(|(a, b)| (a - b).abs() < 1e-5));
    }
    let long = "a".repeat(300);
    let cut = server.post("/embed", &json!({"inputs": [long, "a"]}));
    assert!(cut.1.contains("x-texts-cut: 1") && cut.json()[1].is_array());
    assert_eq!(server.post("/embed", &json!({"inputs": long, "truncate": false})).0, 413);
    assert_eq!(server.metric("requests_total{route=\"/v1/embeddings\",status=\"200\"}"), 24.0);
}

#[test]
fn texts_get_labels_and_ranks_and_tensors_their_outputs() {
    let (folder, labels) =
        (Folder::new(), models::encoder("logits = ReduceMax x axes=1, keepdims=0"));
    let ranks =
        models::encoder("all = ReduceMax x axes=1, keepdims=0\nlogits = Slice all zero axis axis");
    folder.copier(serigraph::DType::I32, 2, &["y"]);
    let line = format!("r={} l={} copy.onnx", ranks.path().display(), labels.path().display());
    let server = Server::start(&folder, &line);
    assert_eq!(server.get("/v1/models", "").json()["data"][2]["id"], "copy");
    let best = server.post("/predict", &json!({"model": "l", "inputs": "aaa"})).json()[0].clone();
    assert!(best["label"] == "LABEL_1" && (best["score"].as_f64().unwrap() - 0.7311).abs() < 1e-4);
    let order = server
        .post("/rerank", &json!({"model": "r", "query": "a", "texts": ["aaa", "c", "bb"]}))
        .json();
    assert_eq!([0, 1, 2].map(|at| order[at]["index"].clone()), [1, 2, 0]);

    let tensor = |shape: &[usize]| json!({"inputs": [{"name": "x", "datatype": "INT32", "shape": shape, "data": [[1, 2], [3, 4]]}]});
    let outputs = server.post("/v2/models/copy/infer", &tensor(&[2, 2])).json();
    assert_eq!(outputs["outputs"][0]["data"], json!([1, 2, 3, 4]));
    for shape in [&[3, 2][..], &[4], &[1 << 40, 1 << 40]] {
        let answer = server.post("/v2/models/copy/infer", &tensor(shape));
        assert!(answer.0 == 400 && answer.2.starts_with("{\"error\":\""), "{}", answer.2);
    }
}

#[test]
fn a_completion_is_the_same_whole_and_streamed_and_no_prompt_is_logged() {
    let (folder, model) = (Folder::new(), models::folder(Dialect::Grouped));
    let path = model.path().display();
    let expected =
        folder.json(&format!("generate {path} -p secret --max-tokens 30 --ignore-eos --json"));
    let server = Server::start(&folder, &format!("m={path} --verbose"));
    let mut request =
        json!({"model": "m", "prompt": "secret", "max_tokens": 30, "ignore_eos": true});
    let whole = server.post("/v1/completions", &request).json();
    assert_eq!(
        (&whole["choices"][0]["text"], &whole["usage"]["total_tokens"]),
        (&expected["text"], &36.into())
    );

    (request["stream"], request["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let body = server.post("/v1/completions", &request).2;
    let events = body.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    let events = Vec::from_iter(events.map(|it| serde_json::from_str::<Value>(&it[6..]).unwrap()));
    let text = String::from_iter(events.iter().filter_map(|it| it["choices"][0]["text"].as_str()));
    assert!(expected["text"] == text && events.last().unwrap()["usage"]["completion_tokens"] == 30);

    for (key, value) in [("frequency_penalty", json!(1)), ("prompt", json!(7)), ("n", json!(99))] {
        let mut request = request.clone();
        request[key] = value;
        let answer = server.post("/v1/completions", &request);
        assert!(
            answer.0 == 400 && answer.2.contains(&format!("\"param\":\"{key}\"")),
            "{}",
            answer.2
        );
    }
    assert!(!String::from_utf8(folder.read("log")).unwrap().contains("secret"));
}

#[test]
fn foreign_names_and_wrong_keys_are_refused() {
    let folder = Folder::new();
    folder.refuses("serve digits.onnx --host 0.0.0.0", "--no-api-key");
    folder.refuses("serve digits.onnx digits.onnx --port 0", "two models are called `digits`");
    assert!(
        Server::try_start(&folder, "digits.onnx --memory 2MiB")
            .err()
            .unwrap()
            .contains("raise --memory")
    );
    let server =
        Server::start(&folder, "digits.onnx SERIGRAPH_API_KEY=k3y --allow-host own.test -v");
    let status = |headers: &str| server.get("/v1/models", &format!("{headers}\r\n")).0;
    let with_key = |header: &str| status(&format!("Authorization: Bearer k3y\r\n{header}"));
    assert_eq!(
        ["Host: localhost:1", "Host: [::1]", "Host: own.test", "Origin: http://127.0.0.1:9"]
            .map(with_key),
        [200; 4]
    );
    assert_eq!(
        [
            "Host: other.test",
            "Host: localhost.other.test",
            "Origin: null",
            "Origin: http://other.test"
        ]
        .map(with_key),
        [403; 4]
    );
    assert_eq!(
        ["Authorization: Bearer k3", "Authorization: k3y", "Accept: */*"].map(status),
        [401; 3]
    );
    assert_eq!(server.get("/health", "").0, 200);
    assert!(!String::from_utf8(folder.read("log")).unwrap().contains("k3y"));
}

#[test]
fn a_full_server_says_when_to_retry_and_recovers_once_its_clients_leave() {
    let (folder, model) = (Folder::new(), models::embedder());
    let server = Server::start(&folder, &format!("{} --memory 48MiB", model.path().display()));
    let promise = |len: usize| format!("POST /embed HTTP/1.0\r\nContent-Length: {len}\r\n\r\n");
    assert_eq!(Answer::read(server.send(&promise(2 << 20))).0, 413);
    let stalled = server.send(&(promise(1 << 20) + &" ".repeat(1_000_000)));
    server.await_metric("request_bytes", |it| it > 3e6);
    let large = format!("{}{}", json!({"inputs": "a"}), " ".repeat(500_000));
    let answer = Answer::read(server.open("/embed", "", &large));
    assert!(answer.0 == 429 && answer.1.contains("retry-after: 1"), "{}", answer.1);
    drop(stalled);
    server.await_metric("request_bytes", |it| it == 0.0);
    assert_eq!(Answer::read(server.open("/embed", "", &large)).0, 200);
    for body in ["{", "[]", "{\"inputs\": []}", "{\"inputs\": [1]}", &"[".repeat(9999)] {
        let answer = Answer::read(server.open("/embed", "", body));
        assert!((400..500).contains(&answer.0) && answer.2.contains("error_type"), "{}", answer.2);
    }
}

#[test]
fn an_idle_model_comes_back_a_slow_client_is_dropped_and_sigterm_drains() {
    let (folder, model) = (Folder::new(), models::embedder());
    let line = format!("{} --idle 1 --client-timeout 3", model.path().display());
    let (mut server, request) = (Server::start(&folder, &line), json!({"inputs": "abc"}));
    let first = server.post("/embed", &request).json();
    let head =
        format!("POST /embed HTTP/1.0\r\nContent-Length: {}\r\n\r\n", request.to_string().len());
    assert_eq!(Answer::read(server.send(&head)).0, 408);
    server.await_metric("model_loaded", |it| it == 0.0);

    let mut unfinished = server.send(&head);
    server.await_metric("request_bytes", |it| it > 0.0);
    assert!(Command::new("kill").arg(server.child.id().to_string()).status().unwrap().success());
    unfinished.write_all(request.to_string().as_bytes()).unwrap();
    assert_eq!(Answer::read(unfinished).json(), first);
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn models_take_turns_in_a_small_budget_and_one_that_was_replaced_is_not_loaded_again() {
    let (folder, first, second) =
        (Folder::new(), models::embedder(), models::folder(Dialect::Grouped));
    let line = format!("a={} b={}", first.path().display(), second.path().display());
    let mut budget = 1 << 20;
    // Each refusal names what one of them needs.
    let server = loop {
        let log = match Server::try_start(&folder, &format!("{line} --memory {budget}")) {
            Ok(server) => break server,
            Err(log) => log,
        };
        budget =
            log.split("needs ").nth(1).unwrap().split(' ').next().unwrap().parse::<u64>().unwrap()
                + (1 << 20);
    };
    let long = json!({"prompt": "a".repeat(150), "max_tokens": 40, "ignore_eos": true});
    for _ in 0..2 {
        let asked = [("/embed", json!({"inputs": "a"})), ("/v1/completions", long.clone())];
        let streams = asked.map(|(path, body)| server.open(path, "", &body.to_string()));
        assert_eq!(streams.map(|it| Answer::read(it).0), [200, 200]);
    }
    assert_eq!(server.post("/v1/completions", &long).0, 200);
    server.await_metric("model_loaded{model=\"a\"}", |it| it == 0.0);
    fs::write(first.path().join("model.onnx"), models::attending("", &["states"])).unwrap();
    assert_eq!(server.post("/embed", &json!({"inputs": "a"})).0, 500);
    assert!(String::from_utf8(folder.read("log")).unwrap().contains("restart it"));
}
