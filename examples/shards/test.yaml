tests:
  equal ids in two shards are distinct:
    timeline:
      - {at: 0s, insert: pay/pay_0/1, row: {no: A, amount: 100}}
      - {at: 0s, insert: pay/pay_1/1, row: {no: B, amount: 250}}
      - {at: 2s, insert: ledger/1, row: {no: A, amount: 100}}
      - {at: 2s, insert: ledger/2, row: {no: B, amount: 250}}
      - {at: 1h, delete: pay/pay_1/1}
      - {at: 65m, expect: {A: ok, B: {verdict: case, failed: [amount, present], difference: -250}}}
