tests:
  an item is paid in two batches:
    timeline:
      - {at: 0s, insert: item/1, row: {batch: null, cents: 1000}}
      - {at: 0s, insert: item/2, row: {batch: B1, cents: 2000}}
      - {at: 0s, insert: item/3, row: {batch: B1, cents: 7000}}
      - {at: 1m, update: item/1, row: {batch: B1}}
      - {at: 2h, insert: bank/1, row: {ref: B1, cents: 6000}}
      - {at: 3h, expect: {B1: pending}}
      - {at: 4h, insert: bank/2, row: {ref: B1, cents: 4000}}
      - {at: 4h, expect: {B1: ok}}
      - {at: 2d, update: item/1, row: {batch: B2}}
      - {at: 2d, insert: bank/3, row: {ref: B2, cents: 1000}}
      - {at: 2d, expect: {B2: ok}}
      - {at: 3d, expect: {B1: {verdict: case, difference: -1000}}}
