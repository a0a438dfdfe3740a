//! Packed weights and compiled programs, kept on disk from one process to the next.
//!
//! An entry is named by the contents of the model's files and by all else that went into it, and is
//! verified whole before it is used. Whatever fails here only costs time: the session goes on as it
//! would without a cache.

mod folder;
mod private;

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;

use foldhash::HashSet;
use serde::Serialize;
use serigraph_device::threads::{current_core, leave_core};
use serigraph_device::{Backend, Environment, Program, WeightSpec};
use serigraph_graph::{Graph, SharedBytes};
use serigraph_onnx::Model;
use serigraph_onnx::internal::Source;
use serigraph_options::SessionOptions;

pub use self::folder::{CacheEntry, CacheFolder, EntryKind};
use self::private::PrivateDraft;
use crate::config::Config;
use crate::store::checksum::checksums;
use crate::store::container::{self, Container, Section, SectionMap, section};
use crate::store::executable::{
    BUILD, CODE, PROGRAM, RECIPE, RELEASE, WEIGHT, key, program_sections,
};
use crate::store::packed::{PackError, Packer};

// The kinds of section that an executable lacks.
const NAME: &str = "name";
const ABOUT: &str = "about";

fn digest(value: &impl Serialize) -> String {
    blake3::hash(&key(value)).to_hex()[..folder::KEY_DIGITS].into()
}

/// The folder of the cache that `options` and `environment` ask for, if any. Where neither turns it
/// on or off, there is one if there is a `default` folder for it.
pub fn cache_folder(
    options: &SessionOptions,
    environment: &Environment,
    default: Option<PathBuf>,
) -> Option<PathBuf> {
    let mut options = options.clone();
    options.apply_cache_environment(environment.popart_cache_dir(), environment.popxl_cache_dir());
    let named = PathBuf::from(options.cache_path());
    let folder = match options.is_set("enableEngineCaching") {
        true => options.enable_engine_caching().then_some(named),
        false => default.map(|default| if options.is_set("cachePath") { named } else { default }),
    };
    folder.filter(|folder| !folder.as_os_str().is_empty())
}

/// One model's part of a cache.
pub(crate) struct Cache {
    folder: CacheFolder,
    limit: u64,
    keeps_weights: bool,
    source: Source,
    /// The model, in words.
    label: String,
    maker: [String; 4],
    /// Made when first needed, which it is not for an executable that suits its session.
    model_key: OnceLock<Option<String>>,
}

impl Cache {
    pub(crate) fn new(
        folder: PathBuf,
        options: &SessionOptions,
        backend: &dyn Backend,
        model: &Model,
        label: String,
    ) -> Self {
        let folder = CacheFolder(folder);
        folder.make_private();
        Self {
            folder,
            limit: options.cache_limit().bytes(),
            keeps_weights: options.enable_variables_caching(),
            source: model.source().clone(),
            label,
            maker: [RELEASE, BUILD, backend.name(), backend.version()].map(String::from),
            model_key: OnceLock::new(),
        }
    }

    fn hash_model(&self) -> io::Result<String> {
        let data_files = Vec::from_iter(self.source.data.keys());
        let checksums = checksums(self.source.files())?;
        self.source.check_unchanged().map_err(io::Error::other)?;
        Ok(digest(&(&self.maker, data_files, checksums)))
    }

    fn model_key(&self) -> Option<&str> {
        self.model_key.get_or_init(|| self.or_warn(self.hash_model())).as_deref()
    }

    /// Does `work`, and hashes the model meanwhile if that is yet to be done.
    pub(crate) fn hashing_beside<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.model_key.get().is_some() {
            return work();
        }
        let core = current_core();
        thread::scope(|scope| {
            // Without the thread, the key is made when it is needed.
            let _ = thread::Builder::new().spawn_scoped(scope, || {
                leave_core(core);
                self.model_key();
            });
            work()
        })
    }

    fn or_warn<T>(&self, outcome: io::Result<T>) -> Option<T> {
        let folder = self.folder.0.display();
        outcome
            .inspect_err(|error| tracing::warn!("cannot use the cache in `{folder}`: {error}"))
            .ok()
    }

    /// A contents of the entry at `path`, if it is there and sound. A damaged one is removed.
    fn open(&self, path: &Path, (key, value): (&str, &str)) -> Option<SectionMap> {
        // Opening a pipe would wait for a writer.
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        let file = serigraph_onnx::internal::map_own_file(file, path).ok()?;
        let name = path.file_name()?.as_encoded_bytes();
        let contents = Container::read(&file).ok().and_then(|container| {
            container
                .contents(key, value)
                .ok()
                .filter(|_| container.text(NAME).is_ok_and(|own| own == name))
        });
        if contents.is_some() {
            folder::touch(path);
        } else {
            tracing::warn!("the cache entry `{}` is damaged, and is made again", path.display());
            let _ = std::fs::remove_file(path);
        }
        contents
    }

    /// The first sections of an entry.
    fn labels(&self, name: &str, detail: &str) -> Vec<Section<'static>> {
        vec![section(NAME, name), section(ABOUT, format!("{}, {detail}", self.label))]
    }

    /// Makes room for an entry, and starts it.
    fn draft(&self, name: &str, bytes: usize) -> io::Result<PrivateDraft> {
        let Some(rest) = self.limit.checked_sub(bytes as u64) else {
            return Err(io::Error::other(format!("{bytes} bytes are over `cacheLimit`; raise it")));
        };
        self.folder.trim(rest)?;
        PrivateDraft::new(&self.folder.0, name)
    }

    fn publish(&self, draft: PrivateDraft, name: &str) -> io::Result<()> {
        draft.publish()?;
        // The clock that stamps a write is too coarse to order entries by.
        folder::touch(&self.folder.0.join(name));
        // Other processes may have filled the room meanwhile.
        self.folder.trim(self.limit)
    }

    /// The name of the entry for an imported graph, which has the shapes and the anchors in it.
    pub(crate) fn programs_entry(&self, graph: &Graph, config: &Config) -> Option<String> {
        let (options, flags) = (config.options.fingerprint().to_string(), config.engine.to_json());
        let rest = (options, flags, config.device.target());
        Some(EntryKind::Programs.file_name(self.model_key()?, &digest(&(graph, rest))))
    }

    /// Each program's machine code.
    pub(crate) fn programs(&self, name: &str) -> Option<SectionMap> {
        self.open(&self.folder.0.join(name), (PROGRAM, CODE))
    }

    pub(crate) fn store_programs(&self, name: &str, graph: &Graph, programs: &[&Program]) {
        let inputs = graph.inputs().iter().map(|&(_, input)| graph.info(input).to_string());
        let mut sections = self.labels(name, &Vec::from_iter(inputs).join(" "));
        sections.extend(program_sections(programs));
        let store = || {
            let places = container::places(sections.iter().map(|section| section.1.len()));
            let draft = self.draft(name, places.last().map_or(0, |last| last.end))?;
            container::write(&sections, BufWriter::new(draft.file()))?;
            self.publish(draft, name)
        };
        self.or_warn(store());
    }

    /// The packed weights of the model's entries that are not among those `seen`, which they join.
    pub(crate) fn weights(&self, seen: &mut HashSet<PathBuf>) -> impl Iterator<Item = SectionMap> {
        let model = Some(self).filter(|cache| cache.keeps_weights).and_then(Self::model_key);
        let mut entries = model.and_then(|key| self.folder.starting(key).ok()).unwrap_or_default();
        entries.retain(|entry| entry.kind == EntryKind::Weights);
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        let unseen = entries.into_iter().filter(|entry| seen.insert(entry.path.clone()));
        unseen.filter_map(|entry| self.open(&entry.path, (RECIPE, WEIGHT)))
    }

    /// Packs `specs` into a new entry, if there can be one.
    pub(crate) fn store_weights(
        &self,
        specs: &[&WeightSpec],
        packer: &Packer<'_>,
    ) -> Result<Option<Vec<SharedBytes>>, crate::Error> {
        let Some(model) = Some(self).filter(|cache| cache.keeps_weights).and_then(Self::model_key)
        else {
            return Ok(None);
        };
        match self.write_weights(model, specs, packer) {
            Ok(packed) => Ok(Some(packed)),
            Err(PackError::File(error)) => Ok(self.or_warn(Err(error))),
            Err(PackError::Other(error)) => Err(error),
        }
    }

    fn write_weights(
        &self,
        model: &str,
        specs: &[&WeightSpec],
        packer: &Packer<'_>,
    ) -> Result<Vec<SharedBytes>, PackError> {
        let name = EntryKind::Weights.file_name(model, &digest(&specs));
        let labels = self.labels(&name, &self.maker[2]);
        let recipes = Vec::from_iter(specs.iter().map(|spec| section(RECIPE, key(spec))));
        let pairs =
            recipes.iter().zip(specs).flat_map(|(recipe, spec)| [recipe.1.len(), spec.bytes]);
        let sizes = Vec::from_iter(labels.iter().map(|label| label.1.len()).chain(pairs));
        let places = container::places(sizes.into_iter());
        let (for_labels, for_pairs) = places.split_at(labels.len());
        let end = places.last().map_or(0, |last| last.end);

        let draft = self.draft(&name, end)?;
        let for_recipes = for_pairs.iter().step_by(2);
        let small = labels.iter().chain(&recipes).zip(for_labels.iter().chain(for_recipes));
        let for_weights = Vec::from_iter(for_pairs.iter().skip(1).step_by(2).cloned());
        let path = self.folder.0.join(&name);
        let file = packer.start_file(draft.file(), &path, end)?;
        small.into_iter().try_for_each(|((_, bytes), place)| file.write(place.start, bytes))?;
        file.pack(specs, &for_weights)?;
        let pairs = recipes.into_iter().zip(file.map(&for_weights)?);
        let pairs = pairs.flat_map(|(recipe, weight)| [recipe, (WEIGHT, weight)]);
        let head = container::head(&Vec::from_iter(labels.into_iter().chain(pairs)))?;
        file.write(0, &head)?;
        let packed = file.map(&for_weights)?;

        // Weights that were read after the model was overwritten must not get its old name.
        self.source.check_unchanged().map_err(|error| PackError::Other(error.into()))?;
        self.or_warn(self.publish(draft, &name));
        Ok(packed)
    }
}
