tests:
  a purge opens and closes nothing:
    timeline:
      - {at: 0s, insert: pay/1, row: {no: A, fen: 100, deleted: 0, created: 2026-01-01}}
      - {insert: pay/2, row: {no: B, fen: 200, deleted: 0, created: 2026-01-01}}
      - {insert: pay/3, row: {no: C, fen: 300, deleted: 0, created: 2026-01-01}}
      - {insert: ledger/1, row: {no: A, fen: 100, created: 2026-01-01}}
      - {insert: ledger/2, row: {no: B, fen: 200, created: 2026-01-01}}
      - {insert: ledger/3, row: {no: C, fen: 300, created: 2026-01-01}}
      - {at: 1d, update: pay/1, row: {deleted: 1}}
      - {at: 1d, delete: ledger/2}
      - {at: 1d5m, expect: {A: case, B: case}}
      - {at: 91d, delete: pay/2}
      - {at: 91d, delete: pay/3}
      - {at: 92d, expect: {C: ok, B: case}, opened: 2}
