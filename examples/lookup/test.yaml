tests:
  a pending lookup holds back the watermark:
    timeline:
      - {at: 0s, insert: refund/1, row: {pay_id: 9, fen: 300}}
      - {at: 1s, insert: ledger/1, row: {kind: REFUND, ext: '{"order": "A"}', fen: 300}}
      - {at: 2m, expect: {A: pending}}
      - {at: 5m, lookup: payment, args: [9], row: {order_no: A}}
      - {at: 1h, expect: {A: ok}, opened: 0}
      - {at: 2h, insert: refund/2, row: {pay_id: 404, fen: 100}}
      - {at: 3h, errors: [refund/2]}
      - {at: 4h, insert: ledger/2, row: {kind: REFUND, ext: "{bad", fen: 1}}
      - {at: 4h, errors: [ledger/2]}
      # The watermark has advanced again.
      - {at: 5h, insert: ledger/3, row: {kind: REFUND, ext: '{"order": "B"}', fen: 1}}
      - {at: 301m, expect: {B: case}}
