tests:
  a refund is booked late, and fen are booked as yuan:
    timeline:
      - {at: 0s, insert: pay/1, row: {order_no: A, status: PAID, fen: 10000}}
      - {at: 1s, expect: {A: pending}}
      - {at: 3s, insert: ledger/1, row: {order_no: A, yuan: 100.00}}
      - {at: 4s, expect: {A: ok}}
      - {at: 1h, insert: refund/1, row: {order_no: A, status: DONE, fen: 3000}}
      - {at: 69m, expect: {A: pending}}
      - {at: 70m, expect: {A: {verdict: case, difference: -30.00}}}
      - {at: 2h, insert: ledger/2, row: {order_no: A, yuan: -30.00}}
      - {at: 2h, expect: {A: ok}}
      - {at: 3h, insert: pay/2, row: {order_no: B, status: PAID, fen: 500}}
      - {at: 3h, insert: ledger/3, row: {order_no: B, yuan: 500.00}}
      - {at: 190m, expect: {B: {verdict: case, difference: -495}}, opened: 2}
