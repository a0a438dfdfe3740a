//! Writes a model again, with new weights.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serigraph_core::TensorId;
use serigraph_graph::{SharedBytes, Weights};

use crate::edit::chunks::{Chunks, Data};
use crate::edit::relocate::{Found, LARGEST_KEPT, Location, relocate};
use crate::error::Refusal;
use crate::file::AtomicFile;
use crate::file::tensor::{Storage, data_file};
use crate::{Contents, Model, OnnxError};

/// The most that protobuf's readers accept.
const LARGEST_MESSAGE: u64 = i32::MAX as u64;

/// How an edited model names the data that its file held inside it.
pub(crate) const INSIDE: &str = "#inside";

/// A model's file, and its data file if it needs one.
struct Files {
    model: Chunks,
    data: Option<Chunks>,
}

/// Adds `data` to a data file, where it can be mapped, and gives its offset.
fn append(file: &mut Chunks, data: Data) -> u64 {
    let offset = file.len().next_multiple_of(if data.len() < 1 << 16 { 64 } else { 4096 });
    file.add(vec![0; (offset - file.len()) as usize]);
    file.add_data(data);
    offset
}

impl Model {
    /// Writes the model to `path`, with `weights` in place of the initializers of the same names.
    /// Where the exporter kept the layers' weights in `Constant` nodes, those count as initializers.
    /// All else in the file stays as it is. A float weight is converted to the file's type.
    ///
    /// A model that has external data, or is over 2 GiB, gets one data file: `path` with `.data`
    /// added. However the process ends, `path` is the old model or the new one, so it may be the
    /// model's own.
    pub fn save(&self, path: impl AsRef<Path>, weights: &Weights) -> Result<(), OnnxError> {
        let saved = self.save_within(path.as_ref(), weights, LARGEST_MESSAGE);
        saved.or_else(|error| self.source.check_unchanged().and(Err(error)))
    }

    fn save_within(&self, path: &Path, weights: &Weights, limit: u64) -> Result<(), OnnxError> {
        self.check_replacements(weights)?;
        let in_use = Contents::read(path).map(|old| old.data_files).unwrap_or_default();
        let location = self.data_name(path, &in_use);
        let files = self.lay_out(weights, &location, limit)?;
        let failed = |error| OnnxError::Write { path: path.into(), error };
        let read = weights.iter().map(|(_, weight)| weight.bytes()).chain(self.source.files());
        let read = SharedBytes::distinct_files(read.cloned());
        let stage = |path: &Path, contents: &_| {
            let staged = self.stage(path, contents)?;
            read.iter().try_for_each(SharedBytes::check_unchanged).map_err(io::Error::other)?;
            Ok(staged)
        };
        let model = stage(path, &files.model).map_err(failed)?;
        let Some(data) = &files.data else { return publish(model).map_err(failed) };

        let (beside, spare_name) = (path.with_file_name(&location), format!("{location}.new"));
        let spare = path.with_file_name(&spare_name);
        let is_in_use = |name: &str| uses(&in_use, name);
        if is_in_use(&location) {
            // Two files cannot be replaced at once, so the model first moves to a spare name for
            // its new data.
            let interim = self.lay_out(weights, &spare_name, limit)?.model;
            let replace = || {
                publish(stage(&spare, data)?)?;
                publish(stage(path, &interim)?)?;
                match fs::remove_file(&beside).and_then(|()| fs::hard_link(&spare, &beside)) {
                    Ok(()) => Ok(()),
                    Err(_) => publish(stage(&beside, data)?),
                }
            };
            replace().map_err(failed)?;
        } else {
            stage(&beside, data).and_then(publish).map_err(failed)?;
        }
        publish(model).map_err(failed)?;
        if is_in_use(&location) || is_in_use(&spare_name) {
            fs::remove_file(spare).map_err(failed)?;
        }
        Ok(())
    }

    fn check_replacements(&self, weights: &Weights) -> Result<(), OnnxError> {
        let initializers: HashSet<&TensorId> =
            self.initializers.iter().chain(&self.constants).collect();
        for (name, new) in weights.iter() {
            let refused = |reason: String| Err(Refusal(reason).of_tensor(name.as_str()));
            let own = self.weights().get(name.as_str());
            if own.is_some_and(|own| {
                own.info() == new.info() && std::ptr::eq(&own.bytes()[..], &new.bytes()[..])
            }) {
                continue;
            }
            let Some(own) = own.filter(|_| initializers.contains(name)) else {
                return refused("the model has no such initializer; leave it out".into());
            };
            let (own, new) = (own.info(), new.info());
            let converts = own.dtype().is_float() && new.dtype().is_float();
            if own.shape() != new.shape() || !(converts || own.dtype() == new.dtype()) {
                return refused(format!("it is {own} in the model, so it cannot become {new}"));
            }
        }
        Ok(())
    }

    /// The name of the data file, which is not one that the model's own file goes on needing. It
    /// replaces only the data of the model at `path`, since a renamed model may be using any other.
    fn data_name(&self, path: &Path, old: &BTreeSet<String>) -> String {
        let real = |path: &Path| path.canonicalize().ok();
        let own = self.path.as_deref().filter(|own| real(own) != real(path));
        let needed = own.iter().flat_map(|own| {
            self.source.data.keys().filter_map(|location| real(&own.with_file_name(location)))
        });
        let needed: Vec<_> = needed.collect();
        let mut name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        loop {
            name.push_str(".data");
            let is_replaced = uses(old, &name) || uses(old, &format!("{name}.new"));
            if real(&path.with_file_name(&name))
                .is_none_or(|it| is_replaced && !needed.contains(&it))
            {
                return name;
            }
        }
    }

    fn lay_out(&self, weights: &Weights, location: &str, limit: u64) -> Result<Files, OnnxError> {
        for all_outside in [false, true] {
            let files = self.placed(weights, location, all_outside)?;
            if files.model.len() <= limit {
                return Ok(files);
            }
        }
        Err(OnnxError::Limit { what: "bytes that cannot go into a data file", limit })
    }

    /// Each tensor stays on the side where it was, unless `all_outside` moves the large ones.
    fn placed(
        &self,
        weights: &Weights,
        location: &str,
        all_outside: bool,
    ) -> Result<Files, OnnxError> {
        let mut storage = Storage::new(self.source.model.clone(), None);
        storage.external = self.source.data.clone();
        let mut outside: Option<Chunks> = None;
        let model = relocate(&self.source.model, &mut |found @ Found { header, name, raw }| {
            let own = found.weight(self);
            let file = data_file(header);
            let data = match (own, name.as_ref().and_then(|name| weights.get(name))) {
                (Some(own), Some(new)) => {
                    let types = (new.info().dtype(), own.info().dtype());
                    let conversion = Some(types).filter(|(from, to)| from != to);
                    Some(Data { bytes: new.bytes().clone(), conversion })
                }
                _ if file.is_some() => {
                    let weight =
                        storage.weight(header).map_err(|why| why.of_tensor(&header.name))?;
                    Some(weight.bytes().clone().into())
                }
                _ if !all_outside => None,
                (Some(own), None) => Some(own.bytes().clone().into()),
                (None, _) => {
                    raw.clone().and_then(|raw| self.source.model.slice(raw)).map(Data::from)
                }
            };
            Ok(data.map(|data| {
                let (length, was_outside) =
                    (data.len(), file.is_some_and(|f| !f.starts_with(INSIDE)));
                if length > 0 && (was_outside || all_outside && length > LARGEST_KEPT as u64) {
                    let offset = append(outside.get_or_insert_default(), data);
                    return Location::Outside { location: location.into(), offset, length };
                }
                Location::Inside(data)
            }))
        })?;
        Ok(Files { model, data: outside })
    }

    fn stage(&self, path: &Path, chunks: &Chunks) -> io::Result<AtomicFile> {
        AtomicFile::remove_leftovers(path);
        let staged = AtomicFile::new(path)?.with_privacy(self.privacy);
        let mut out = BufWriter::new(staged.file());
        chunks.write(&self.source.model, &mut out)?;
        out.flush()?;
        drop(out);
        staged.file().sync_all().and(Ok(staged))
    }
}

fn uses(data_files: &BTreeSet<String>, name: &str) -> bool {
    data_files.iter().any(|file| file.trim_start_matches("./") == name)
}

fn publish(staged: AtomicFile) -> io::Result<()> {
    staged.close()?()
}

#[cfg(test)]
mod tests {
    use serigraph_core::{DType, Tensor};

    use super::*;
    use crate::file::writer::ModelWriter;

    #[test]
    fn a_model_past_the_limit_of_a_message_moves_its_large_tensors_to_a_data_file() {
        let ramp = |len: usize| Tensor::new([len], (0..len).map(|x| x as f32).collect()).unwrap();
        let writer = ModelWriter::new(18).input("x", DType::F32, &["1000"]);
        let writer = writer.weight("large", &ramp(1000)).weight("small", &ramp(1));
        let bytes = writer.nodes("y = Sum x large small").finish(&["y"]);
        let (model, folder) = (Model::from_bytes(bytes).unwrap(), tempfile::tempdir().unwrap());
        let path = folder.path().join("m.onnx");
        model.save_within(&path, &Weights::new(), 2000).unwrap();
        assert_eq!(fs::read(folder.path().join("m.onnx.data")).unwrap(), ramp(1000).bytes());
        let saved = Model::open(&path).unwrap();
        assert_eq!(saved.weights().get("large").unwrap().to_tensor().unwrap(), ramp(1000));
        assert_eq!(saved.weights().get("small").unwrap().to_tensor().unwrap(), ramp(1));
        let refusal = model.save_within(&path, &Weights::new(), 20).unwrap_err();
        assert!(matches!(refusal, OnnxError::Limit { .. }), "{refusal}");
    }
}
