tests:
  an old row is checked against its counterpart:
    rule: booked
    timeline:
      - {at: 0s, insert: pay/1, row: {order_no: A, fen: 10000}}
      - {at: 0s, insert: pay/2, row: {order_no: B, fen: 700}}
      - {at: 1s, insert: ledger/7, row: {id: 7, order_no: A, fen: 10000}}
      - {at: 1s, insert: ledger/8, row: {id: 8, order_no: B, fen: 700}}
      - {at: 40d, update: ledger/7, row: {fen: 1000}}
      - {at: 40d, update: ledger/8, row: {memo: checked}}
      - {at: 40d1m, expect: {A: pending, B: ok}}
      - {at: 40d5m, expect: {A: {verdict: case, difference: 9000}, B: ok}}
      - {at: 41d, update: ledger/7, row: {fen: 10000}}
      - {at: 41d, expect: {A: ok}, opened: 1}

  an edit of the amount is a case of its own:
    rule: never-edited
    timeline:
      - {at: 0s, insert: ledger/7, row: {id: 7, order_no: A, fen: 10000}}
      - {at: 0s, insert: ledger/8, row: {id: 8, order_no: B, fen: 700}}
      - {at: 40d, update: ledger/7, row: {fen: 1000}}
      - {at: 40d, update: ledger/8, row: {memo: checked}}
      - {at: 40d, expect: {7: case, 8: ok}}
      - {at: 41d, update: ledger/7, row: {fen: 10000}}
      - {at: 400d, expect: {7: case}, opened: 1}
