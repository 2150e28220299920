"""Bring what an earlier release or DomainBed's loop stored into today's form.

Nothing else knows the older forms. All have format 1, to which each release has only added keys:

- ``5f3091a`` stored no declarations, overrides, revisions or caveats.
- ``743e865`` stored no roles and no ``code``, had the first crop, and knew a plugin by its text.
- ``c768cfd``, like those, stored a recipe's values, but not its name or its form.
- In the first two, SWAD was off by default, and neither copies nor unasked splits were kept apart.
  Data that is split otherwise today has another fingerprint.
"""
# ruff: noqa: F401

from dgproto_algo.store.migrate.documents import current, of_domainbed
from dgproto_algo.store.migrate.fingerprints import with_current_fingerprint
from dgproto_algo.store.migrate.identity import with_current_digests, with_stored_averaging
from dgproto_algo.store.migrate.models import of_model_file
from dgproto_algo.store.migrate.reviews import first_review, review_keys
from dgproto_algo.store.migrate.signatures import among_signatures, with_known_groups
from dgproto_algo.store.migrate.states import restore_optimizer, resume_state
