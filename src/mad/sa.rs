//! The subnet administrator's framing: a template record with a mask of the fields to match, and tables in reply.

use super::{Class, Mad, MadAddress, MadError, Method, UmadState, field::u16_at};
use crate::model::SecretKey;

pub const DATA: usize = Mad::SA_DATA;
const SM_KEY: usize = 36;
const ATTRIBUTE_OFFSET: usize = 44;
const COMPONENT_MASK: usize = 48;
/// The well-known GUID that the kernel uses for the SA (`IB_SA_WELL_KNOWN_GUID`).
const SA_GUID: u64 = 0x0200_0000_0000_0002;

pub trait Record: Sized {
    const LEN: usize;

    /// `data` holds at least `LEN` bytes.
    fn decode(data: &[u8]) -> Result<Self, MadError>;
}

/// `None` until a subnet manager has configured the port.
pub fn address(port: &UmadState, grh_required: bool) -> Option<MadAddress> {
    Some(MadAddress {
        sl: port.sm_sl,
        gid: grh_required.then(|| port.gid_of(SA_GUID)),
        ..port.services_at(port.sm_lid?)
    })
}

pub fn request(method: Method, attribute: u16, components: u64, template: &[u8]) -> Mad {
    Mad::new(Class::SubnetAdministration, method, attribute, 0)
        .with(COMPONENT_MASK, &components.to_be_bytes())
        .with(DATA, template)
}

pub fn trusted(request: Mad, key: SecretKey) -> Mad {
    request.with(SM_KEY, &key.expose().to_be_bytes())
}

/// The one record in a reply to a Get.
pub fn record<R: Record>(reply: &[u8]) -> Result<R, MadError> {
    R::decode(reply.get(DATA..DATA + R::LEN).ok_or(MadError::Truncated)?)
}

/// Every record in a reply to a GetTable. A table that ends inside a record was cut, and is an error.
pub fn table<R: Record>(reply: &[u8]) -> Result<Vec<R>, MadError> {
    let stride = usize::from(u16_at(reply, ATTRIBUTE_OFFSET)) * 8;
    let data = &reply[DATA..];
    let is_padding = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
    if is_padding(data) {
        return Ok(Vec::new());
    }
    if stride < R::LEN {
        return Err(MadError::Malformed("its records overlap"));
    }
    data.chunks(stride)
        .filter(|chunk| !is_padding(chunk))
        .map(|chunk| if chunk.len() < R::LEN { Err(MadError::Truncated) } else { R::decode(chunk) })
        .collect()
}

impl Record for super::class_port_info::Capabilities {
    const LEN: usize = super::class_port_info::LEN;

    fn decode(data: &[u8]) -> Result<Self, MadError> {
        Ok(super::class_port_info::capabilities(data))
    }
}
