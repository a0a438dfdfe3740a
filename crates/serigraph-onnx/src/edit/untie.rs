//! Separates the weights that an exporter merged because their values were equal.

use crate::edit::Edit;
use crate::file::proto::NodeProto;
use crate::parameters::ties::UNTIED;
use crate::parameters::trainable::Stored;
use crate::parameters::uses::Use;
use crate::{Model, OnnxError};

fn result(node: &NodeProto) -> Option<&String> {
    node.output.iter().find(|name| !name.is_empty())
}

impl Model {
    /// The same model, in which no node shares a weight that could train. Each further use gets a
    /// copy, named `NODE.inputN` for the node and the position of its input. The weight itself
    /// stays with its uses as a statistic or a setting, or within subgraphs, or else with its
    /// first. No data is copied until the model is trained or saved.
    ///
    /// This also parts weights that were tied on purpose, such as a language model's embedding
    /// and its last layer. Where two weights are then copies of each other, the model's metadata
    /// says that they are not [tied](crate::Tie).
    pub fn untied(self) -> Result<Self, OnnxError> {
        let mut edit = None;
        for Stored { name, weight, uses } in self.uses()? {
            let info = weight.info();
            let can_part = |used: &&Use<'_>| used.site.is_some() && used.trains(info);
            let first_keeps_it = uses.iter().all(|used| can_part(&used));
            for used in uses.iter().filter(can_part).skip(first_keeps_it.into()) {
                let Some((node, position)) = used.site else { continue };
                let Some(user) = result(node) else { continue };
                let edit = match &mut edit {
                    Some(edit) => edit,
                    None => edit.insert(Edit::new(&self)?),
                };
                let wanted = format!("{}.input{position}", used.user);
                let mut own = edit.copy_weight(&wanted, name.as_str(), info);
                for passer in used.detour.iter().filter(|node| node.op_type != "Identity") {
                    let output = edit.fresh_name(&format!("{wanted}/{}", passer.op_type));
                    let Some(passer) = edit.maker(&passer.output[0]) else { continue };
                    let mut twin = passer.twin(&output);
                    twin.inputs[0] = std::mem::replace(&mut own, output);
                    edit.insert_before(user, twin);
                }
                edit.rewire(user, position, &own);
            }
        }
        let parted = match edit {
            Some(edit) => edit.finish()?,
            None => self,
        };
        if parted.ties(&parted.candidates()?)?.is_empty() {
            return Ok(parted);
        }
        let mut edit = Edit::new(&parted)?;
        edit.mark(UNTIED, Some("true"));
        edit.finish()
    }
}
