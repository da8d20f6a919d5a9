tests:
  rows change after 400 days:
    timeline:
      - {at: 0s, insert: pay/1, row: {order_no: A, status: PAID, amount: 100}}
      - {insert: pay/2, row: {order_no: B, status: PAID, amount: 100}}
      - {insert: pay/3, row: {order_no: C, status: PAID, amount: 100}}
      - {insert: pay/4, row: {order_no: D, status: PAID, amount: 100}}
      - {insert: pay/5, row: {order_no: E, status: PAID, amount: 100}}
      - {insert: ledger/1, row: {order_no: A, amount: 100}}
      - {insert: ledger/2, row: {order_no: B, amount: 100}}
      - {insert: ledger/3, row: {order_no: C, amount: 100}}
      - {insert: ledger/4, row: {order_no: D, amount: 100}}
      - {insert: ledger/5, row: {order_no: E, amount: 100}}
      - {at: 400d, delete: ledger/1}
      - {update: pay/2, row: {status: CANCELLED}}
      - {update: ledger/3, row: {amount: 0}}
      - {insert: pay/6, row: {order_no: D, status: PAID, amount: 1}}
      - {update: ledger/5, row: {memo: checked}}
      - at: 401d
        expect:
          A: {verdict: case, difference: 100}
          B: {verdict: case, difference: -100}
          C: {verdict: case, difference: 100}
          D: {verdict: case, difference: 1}
          E: ok
          F: unknown
      - {at: 402d, insert: ledger/6, row: {order_no: D, amount: 1}}
      - {at: 402d, expect: {D: ok}, opened: 4}
