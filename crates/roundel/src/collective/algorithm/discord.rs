//! Finds out who asked for what, or who refused, once the ranks know that they do not agree.
//!
//! A header has only digests of the dimensions and the label, so this is when their text is sent.

use bytemuck::{Pod, Zeroable};

use super::Rank;
use crate::collective::group::{Group, by_text};
use crate::collective::op::{GroupRank, Header, HostRank, note};
use crate::network::garbled;
use crate::{Error, ErrorKind, Result};

/// The first byte of a note that describes a call. Any other note is a reason to refuse.
const DESCRIPTION: u8 = 0xff;
/// The most different calls that a message spells out.
const MOST_CLAIMS: usize = 64;

/// What some ranks have asked for.
struct Claim {
    header: Header,
    note: Vec<u8>,
    ranks: Vec<u16>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sizes {
    header: Header,
    note: u32,
    ranks: u32,
}

impl Claim {
    fn is_refusal(&self) -> bool {
        self.note.first().is_some_and(|&first| first != DESCRIPTION)
    }

    fn text(&self) -> String {
        let details = String::from_utf8_lossy(self.note.get(1..).unwrap_or_default());
        format!("asked for {}{details}", self.header)
    }
}

#[derive(Default)]
struct Claims(Vec<Claim>);

impl Claims {
    /// All refusals are one claim, with the reason of the lowest rank, which is its first.
    fn add(&mut self, mut claim: Claim) {
        if self.0.len() >= MOST_CLAIMS
            && !claim.is_refusal()
            && self.0.iter().all(|it| it.header != claim.header)
        {
            claim.header = Header {
                call: u64::MAX,
                count: 0,
                dims: 0,
            };
            claim.note.clear();
        }
        let is_same = |it: &&mut Claim| match claim.is_refusal() {
            true => it.is_refusal(),
            false => !it.is_refusal() && it.header == claim.header,
        };
        match self.0.iter_mut().find(is_same) {
            None => self.0.push(claim),
            Some(known) => {
                if claim.ranks[0] < known.ranks[0] {
                    std::mem::swap(known, &mut claim);
                }
                known.ranks.append(&mut claim.ranks);
            }
        }
    }

    fn encode(&self) -> Vec<u8> {
        let encode = |Claim {
                          header,
                          note,
                          ranks,
                      }: &Claim| {
            let sizes = Sizes {
                header: *header,
                note: note.len() as u32,
                ranks: ranks.len() as u32,
            };
            [
                bytemuck::bytes_of(&sizes),
                note,
                bytemuck::cast_slice(ranks),
            ]
            .concat()
        };
        self.0.iter().flat_map(encode).collect()
    }

    /// Takes any bytes.
    fn decode(parts: &[&[u8]], size: usize) -> Result<Self> {
        let next = |bytes: &mut &[u8]| {
            let sizes: Sizes = bytemuck::pod_read_unaligned(bytes.split_off(..size_of::<Sizes>())?);
            let note = bytes
                .split_off(..(sizes.note as usize).min(note::MAX_BYTES))?
                .to_vec();
            let ranks: Vec<u16> = bytemuck::pod_collect_to_vec(
                bytes.split_off(..2 * (sizes.ranks as usize).min(size))?,
            );
            let is_sound = !ranks.is_empty() && ranks.iter().all(|&rank| usize::from(rank) < size);
            is_sound.then_some(Claim {
                header: sizes.header,
                note,
                ranks,
            })
        };
        let mut claims = Self::default();
        for mut bytes in parts.iter().copied() {
            while !bytes.is_empty() {
                claims.add(next(&mut bytes).ok_or_else(|| garbled("a list of calls"))?);
            }
        }
        Ok(claims)
    }

    /// The ranks at fault are those that refused. If none did, they are those outside the majority, or all
    /// if there is none. A rank that fits every other, as one with a flat array may, is not counted.
    fn verdict(&self, group: &Group) -> Error {
        let ranks = |claim: &Claim| {
            claim
                .ranks
                .iter()
                .map(|&rank| usize::from(rank))
                .collect::<Vec<_>>()
        };
        if let Some(claim) = self.0.iter().find(|claim| claim.is_refusal()) {
            let first = GroupRank::new(claim.ranks[0].into());
            return refusal(group, note::decode(&claim.note), first, claim.header)
                .with_ranks(ranks(claim));
        }
        let fits = |one: &Claim, other: &Claim| one.header.merge(other.header).is_some();
        let parties = || {
            self.0
                .iter()
                .filter(|one| !self.0.iter().all(|other| fits(one, other)))
        };
        let count = |test: &dyn Fn(&Claim) -> bool| {
            parties()
                .filter(|it| test(it))
                .map(|it| it.ranks.len())
                .sum::<usize>()
        };
        let at_fault =
            parties().filter(|one| 2 * count(&|other| fits(one, other)) <= count(&|_| true));
        let mut texts: Vec<_> = (self.0.iter())
            .flat_map(|claim| ranks(claim).into_iter().map(move |rank| (rank, claim)))
            .collect();
        texts.sort_by_key(|&(rank, _)| rank);
        let texts = by_text(
            group,
            texts
                .into_iter()
                .map(|(rank, claim)| (GroupRank::new(rank), claim.text())),
        );
        Error::new(ErrorKind::Mismatch, format!("the ranks disagree: {texts}"))
            .with_ranks(at_fault.flat_map(ranks))
    }
}

fn refusal(group: &Group, reason: Error, rank: GroupRank, call: Header) -> Error {
    reason.consequence(format_args!(
        "{} cannot take part in {}",
        group.in_job(rank),
        call.operation()
    ))
}

impl Rank<'_> {
    /// What the ranks of this host posted in the last round.
    fn claims(&self) -> Claims {
        let mut claims = Claims::default();
        for rank in HostRank::all(self.place().1) {
            let (header, note) = self.rounds.posted(rank);
            let note = note.map_or(Vec::new(), |note| {
                note[..note.len().min(note::MAX_BYTES)].to_vec()
            });
            claims.add(Claim {
                header,
                note,
                ranks: vec![self.group.in_group(rank).index() as u16],
            });
        }
        claims
    }

    /// The error of a call across hosts that this rank cannot take part in.
    pub(super) async fn refuse(&mut self, reason: Error) -> Result<Error> {
        self.dissent().await?;
        self.explain(Some(reason)).await
    }

    /// The call's error, once a round on this host has ended in discord. `reason` is this rank's own.
    pub(super) async fn explain(&mut self, reason: Option<Error>) -> Result<Error> {
        let (group, mut claims) = (self.group, self.claims());
        let lacks_text = !claims.0.iter().any(Claim::is_refusal)
            && claims.0.iter().any(|it| it.header.has_digest());
        if lacks_text || group.remote.is_some() {
            let describe = || [&[DESCRIPTION], self.op.details().as_bytes()].concat();
            self.post_note(&reason.as_ref().map_or_else(describe, note::encode))
                .await?;
            claims = self.claims();
        }
        let found = match group.remote {
            None => claims.verdict(group),
            Some(_) => {
                let mut verdict = Vec::new();
                if self.leads() {
                    let merge = |parts: &[&[u8]], _| {
                        Claims::decode(parts, group.size()).map(|it| it.encode())
                    };
                    let all = self.double(claims.encode(), merge).await?;
                    verdict = note::encode_with_ranks(
                        &Claims::decode(&[&all], group.size())?.verdict(group),
                    );
                }
                self.post_note(&verdict).await?;
                note::decode_with_ranks(self.rounds.posted(HostRank::new(0)).1.unwrap_or_default())
            }
        };
        let own = |reason| {
            refusal(group, reason, group.rank, self.header).with_ranks(found.ranks().to_vec())
        };
        Ok(reason.map(own).unwrap_or(found))
    }
}
