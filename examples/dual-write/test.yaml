tests:
  a stalled source raises no case:
    timeline:
      - {at: 0s, insert: legacy/1, row: {no: A, merchant: 3, st: 1, fen: 900}}
      - {at: 1s, insert: modern/1, row: {no: A, state: NEW, fen: 900}}
      - {at: 5s, expect: {A: ok}}
      - {at: 10s, stall: modern}
      - {at: 20s, update: legacy/1, row: {st: 2}}
      - {at: 21s, update: modern/1, row: {state: PAID}}
      - {at: 1h, expect: {A: pending}}
      - {at: 1h, resume: modern}
      - {at: 1h, expect: {A: ok}, opened: 0}
      - {at: 2h, insert: legacy/2, row: {no: B, merchant: 3, st: 2, fen: 700}}
      - {at: 2h, insert: modern/2, row: {no: B, state: NEW, fen: 700}}
      - {at: 121m, expect: {B: {verdict: case, failed: [state]}}}
      - {at: 3h, update: legacy/1, row: {st: 9}}
      - {at: 3h, errors: [legacy/1], expect: {A: error}}
