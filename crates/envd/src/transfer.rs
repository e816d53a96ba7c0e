//! `/files`: a file's content, in and out, in bounded memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::connect::{Code, Fault, Outcome};
use crate::entries::{Metadata, set_metadata};
use crate::files::make_parents;
use crate::steps::{Action, Step};
use crate::{Envd, Shared};

const BUFFER: usize = 128 << 10;
const METADATA_HEADER: &str = "x-metadata-";

#[derive(Deserialize)]
pub struct At {
    path: Option<String>,
}

#[derive(Serialize)]
pub struct Written {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

fn no_path() -> Fault {
    Fault::new(Code::InvalidArgument, "the request names no file; give `path`")
}

/// A FIFO must not keep the server waiting.
fn open_regular(path: &Path, options: &mut std::fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path)?;
    match file.metadata()? {
        found if found.is_file() => Ok(file),
        found if found.is_dir() => Err(io::Error::other("it is a directory")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

pub async fn download(State(envd): Shared, Query(at): Query<At>) -> Outcome<Response> {
    let path = envd.path(&at.path.ok_or_else(no_path)?);
    let file = open_regular(&path, File::options().read(true))
        .map_err(|cause| Fault::io("read", &path, cause))?;
    // The files of /proc say that they are empty.
    let size = file.metadata().map(|it| it.len()).ok().filter(|size| *size > 0);
    let content = ReaderStream::with_capacity(
        tokio::fs::File::from_std(file).take(size.unwrap_or(u64::MAX)),
        BUFFER,
    );
    let length = size.map(|size| [("content-length", size)]);
    Ok(([("content-type", "application/octet-stream")], length, Body::from_stream(content))
        .into_response())
}

pub async fn upload(
    State(envd): Shared,
    Query(at): Query<At>,
    headers: HeaderMap,
    body: Body,
) -> Outcome<Json<Vec<Written>>> {
    let mut raw = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let written = receive(&envd, at, &headers, &mut raw).await;
    // A client that is still sending would see a broken pipe, and not the answer.
    let _ = tokio::io::copy_buf(&mut raw, &mut tokio::io::sink()).await;
    written.map(Json)
}

async fn receive(
    envd: &Envd,
    at: At,
    headers: &HeaderMap,
    raw: impl AsyncBufRead + Send + Unpin,
) -> Outcome<Vec<Written>> {
    let text =
        |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let metadata = headers
        .keys()
        .filter_map(|name| {
            Some((name.as_str().strip_prefix(METADATA_HEADER)?.into(), text(name.as_str()).into()))
        })
        .collect();
    let content: Box<dyn AsyncRead + Send + Unpin> = match text("content-encoding") {
        "" | "identity" => Box::new(raw),
        "gzip" => Box::new(GzipDecoder::new(raw)),
        _ => {
            return Err(Fault::new(
                Code::InvalidArgument,
                "the only encoding that is understood is gzip",
            ));
        }
    };
    let Ok(boundary) = multer::parse_boundary(text("content-type")) else {
        let path = envd.path(&at.path.ok_or_else(no_path)?);
        return Ok(vec![write(&path, content, &metadata).await?]);
    };
    let bad = |cause| Fault::new(Code::InvalidArgument, format!("cannot read the upload: {cause}"));
    let (mut parts, mut written) = (
        multer::Multipart::new(ReaderStream::with_capacity(content, BUFFER), boundary),
        Vec::new(),
    );
    while let Some(part) = parts.next_field().await.map_err(bad)? {
        if part.name() == Some("file") {
            let path = envd.path(at.path.as_deref().or(part.file_name()).ok_or_else(no_path)?);
            written.push(
                write(&path, StreamReader::new(part.map_err(io::Error::other)), &metadata).await?,
            );
        }
    }
    Ok(written)
}

async fn write(
    path: &Path,
    content: impl AsyncRead + Unpin,
    metadata: &Metadata,
) -> Outcome<Written> {
    let fill = async {
        let file = open_regular(path, File::options().write(true).create(true).truncate(true))?;
        // E2B's own server changes the file's owner here, and its SDKs' watchers expect that event.
        let _ = file.metadata().and_then(|found| file.set_permissions(found.permissions()));
        set_metadata(&file, path, metadata)?;
        let mut file = tokio::fs::File::from_std(file);
        tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, content), &mut file).await?;
        file.flush().await
    };
    let work = async {
        make_parents(path)?;
        fill.await.map_err(|cause| Fault::io("write", path, cause))
    };
    Step::around(Action::Change { tool: "write", paths: &[path] }, work).await?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    Ok(Written {
        name,
        kind: "file",
        path: path.to_string_lossy().into(),
        metadata: metadata.clone(),
    })
}
