//! The list of procedures that a server can offer, for `amcell call`.

use super::codec::{Encoding, Kind};
use super::procedure::{NoArguments, Procedure};

/// A procedure's name, its encoding, each of its arguments, its upload, whether it gives a stream, and the type
/// of its result or items. All is as it was declared, and what it lacks is empty.
pub type Listed = (String, String, Vec<String>, String, bool, String);

/// The procedure that gives the list.
pub const LIST: &Procedure = {
    const KIND: Kind = Kind { is_stream: false, has_upload: false };
    const HANDLER: &str = "amcell.rpc.list/Postcard";
    &Procedure::new::<NoArguments, Vec<Listed>>(
        "amcell.rpc.list",
        HANDLER,
        Encoding::Postcard,
        KIND,
        ["", ""],
    )
};

/// The list of `procedures`, by name.
pub(super) fn list(procedures: &[&Procedure]) -> Vec<Listed> {
    let describe = |procedure: &&Procedure| {
        let [upload, result] = procedure.declared_types.map(String::from);
        let arguments = procedure.declared_arguments.iter().map(|&it| it.into()).collect();
        let encoding = format!("{:?}", procedure.result.encoding());
        (procedure.name.into(), encoding, arguments, upload, procedure.kind.is_stream, result)
    };
    let mut all = Vec::from_iter(procedures.iter().filter(|it| it.id != LIST.id).map(describe));
    all.sort();
    all
}
